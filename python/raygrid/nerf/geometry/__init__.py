"""Surfaces from a field, by TSDF fusion and marching cubes."""
