"""A run's folder: training it, its checkpoint and its scores."""
