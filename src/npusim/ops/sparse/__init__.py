"""Attention over keys that each query chooses, and the operators that choose them."""
