"""The operators: ATen's in `aten`, and `torch.ops.npu` and `torch.ops.atb` in one module or folder a family."""
