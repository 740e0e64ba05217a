"""Attention. `core` computes it; the other modules translate each operator's arguments into calls of the core."""
