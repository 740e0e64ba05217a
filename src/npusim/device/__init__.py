"""The `npu` device: the C++ core, plans, formats, memory, streams and generators."""
