"""Ready-made functions and modules built on the custom operators."""
