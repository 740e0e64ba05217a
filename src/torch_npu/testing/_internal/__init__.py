"""Bases for multi-process tests. Unlike the rest of the package, these import PyTorch's test library."""
