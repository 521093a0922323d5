"""Devices, ranks, errors and files."""
