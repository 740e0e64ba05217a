"""Print what the installed vLLM and vllm-ascend need, less the packages for NVIDIA's and Huawei's hardware."""

from importlib import metadata

FOR_CUDA = ("torch", "pynv", "flashinfer", "apache-tvm", "tilelang", "nv", "fastsafe", "quack", "tokenspeed", "humming")
FOR_VLLM_ASCEND = "transformers==5.14.1 decorator msgpack pandas pybind11 scipy setuptools-scm wheel"

needed = [line for line in metadata.requires("vllm") if "extra ==" not in line]
print(*(line for line in needed if not line.lower().startswith(FOR_CUDA)), *FOR_VLLM_ASCEND.split(), sep="\n")
