"""Sending device tensors to other processes."""
