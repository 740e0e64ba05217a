"""ATen's operators on the device: which go through the boxed kernel, and where the chip differs from the CPU."""
