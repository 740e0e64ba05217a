"""Attention from before flash attention: it keeps whole probability matrices, and tokens are rows of a matrix."""
