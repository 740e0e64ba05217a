"""Normalisation layers, alone and fused with a residual or an activation."""
