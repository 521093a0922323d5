"""The fused MLP and the fused Adam optimiser."""
