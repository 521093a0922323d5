"""Captures: their photos, poses and formats, and structure from motion."""
