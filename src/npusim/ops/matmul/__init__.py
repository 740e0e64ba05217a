"""Matrix products. The grouped ones share `groups` (who gets which rows) and `experts` (one product)."""
