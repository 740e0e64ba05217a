"""Modules built on the custom operators."""
