"""Top-level names that are more than an alias of an operator. Each module lists its own in `__all__`."""
