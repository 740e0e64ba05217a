"""Narrow number formats, and quantising to them."""
