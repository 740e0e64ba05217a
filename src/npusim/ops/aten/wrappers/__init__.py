"""Where upstream's C++ wrappers of ATen operators differ from the CPU. docs/wrappers.md is generated from these."""
