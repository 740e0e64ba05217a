"""The attention operators of ATB, the transformer library that vLLM and SGLang call as `torch.ops.atb`."""
