"""What the chip refuses of ATen's operators."""
