"""Key-value caches: writing, reading, and the projections that are fused with a write."""
