"""Fused operators on DTensors. Importing this registers them; the first `npu` device mesh does so."""

from npusim.dtensor import layouts, sdpa  # noqa: F401
