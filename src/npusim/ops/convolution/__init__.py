"""Convolutions under upstream's own names."""
