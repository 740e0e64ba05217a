"""Writing, reordering and offloading blocks of the cache."""

import ctypes

from torch import Tensor

from npusim.integration.adapters import adapter
from npusim.integration.projects.vllm_ascend.variants import as_torch_npu
from npusim.numerics.preconditions import has_values, require_choice, require_range, require_within
from npusim.target.errors import require


@adapter("_C_ascend::npu_scatter_nd_update_v2(Tensor(a!) var, Tensor indices, Tensor update) -> ()")
def npu_scatter_nd_update_v2(var: Tensor, indices: Tensor, update: Tensor) -> None:
    """Writes `update` at the coordinates in each row of `indices`. A negative one marks padding, which is skipped."""
    require(indices.dim() > 0, "indices must have a dimension")
    shape = (*indices.shape[:-1], *var.shape[indices.shape[-1] :])
    is_fit = [size for size in update.shape if size != 1] == [size for size in shape if size != 1]
    as_torch_npu("npu_scatter_nd_update_", var, indices, update.reshape(shape) if is_fit else update)


@adapter(
    """_C_ascend::transpose_kv_cache_by_block(Tensor[] kCache, Tensor[] vCache, Tensor blockIDs, int blockSize,
    int headNum, int headDim, int splitNum, int layerNum) -> ()""",
    shapes="kCache[_,blockSize,headNum,headDim] vCache[_,blockSize,headNum,headDim] blockIDs[_]",
    writes=("kCache", "vCache"),
)
def transpose_kv_cache_by_block(
    kCache: list[Tensor],
    vCache: list[Tensor],
    blockIDs: Tensor,
    blockSize: int,
    headNum: int,
    headDim: int,
    splitNum: int,
    layerNum: int,
) -> None:
    """Puts in token order the blocks that hold `splitNum` ranks' heads one rank after another."""
    require(splitNum > 0 and headNum % splitNum == 0, f"splitNum must divide the {headNum} heads, but is {splitNum}")
    require(len(kCache) == len(vCache) == layerNum, f"kCache and vCache must each have layerNum, {layerNum}, tensors")
    for cache in (*kCache, *vCache) if has_values(blockIDs) else ():
        require_within("blockIDs", blockIDs, 0, cache.shape[0])
        pieces = cache[blockIDs].reshape(-1, splitNum, blockSize, headNum // splitNum, headDim)
        cache[blockIDs] = pieces.transpose(1, 2).flatten(2, 3)


@adapter(
    "_C_ascend::swap_blocks_batch(Tensor x, Tensor y, Tensor z, int direction) -> ()",
    shapes="x[N] y[N] z[N]",
    on_device=True,
    takes_cpu=True,
    has_side_effect=True,
)
def swap_blocks_batch(x: Tensor, y: Tensor, z: Tensor, direction: int) -> None:
    """Copies `z` bytes from each address in `x` to that in `y`. A device's address is one on the host."""
    require_choice("direction", direction, 0, 1, 2)
    if has_values(x):
        sources, targets, sizes = x.tolist(), y.tolist(), z.tolist()
        require_range("the sizes", sizes, 0)
        require_range("the addresses", sources + targets, 1)
        for source, target, size in zip(sources, targets, sizes):
            ctypes.memmove(target, source, size)
