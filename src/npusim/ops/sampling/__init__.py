"""Choosing the next token, and moving a batch of sequences on by it."""
