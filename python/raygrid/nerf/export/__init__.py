"""Mesh and point cloud files."""
