"""Attention and experts on separate workers, which pass tokens through windows of device memory."""
