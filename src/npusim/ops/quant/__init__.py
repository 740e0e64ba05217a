"""Quantisation. Other families build on `number_formats`, `quantiser`, `packing`, `products` and `microscaling`."""
