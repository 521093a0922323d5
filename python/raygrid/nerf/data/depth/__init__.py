"""Depth for training views, from sparse points and from a sensor, checked before it is used."""
