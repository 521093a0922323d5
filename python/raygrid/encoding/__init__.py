"""Encodings of positions and directions: hash grids, harmonics, frequencies and Morton codes."""
