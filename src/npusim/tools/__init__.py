"""The `npusim` command, `npu-smi` and the pytest plugin."""
