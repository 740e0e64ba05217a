"""Triton kernels, run as Python on NumPy, one program after another, on the tensors' own bytes.

`frontend` goes through a kernel once for each set of types and constants, as Triton's does. `launch` then runs it.
"""
