"""Cameras, rays, occupancy grids, ray marching and volume rendering."""
