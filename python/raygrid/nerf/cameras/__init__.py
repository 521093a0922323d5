"""Camera paths, orbits, the up direction and camera files."""
