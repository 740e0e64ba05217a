"""MindSpeed's `lcal` extension: a matrix product and a collective in one kernel, for `--coc-fused-kernel`.

The ranks of a call share no process group. They meet by the name of a domain, which holds within one machine.
"""

import os
import weakref

import torch.distributed as dist
from torch import Tensor

from npusim.device.calls import Arguments
from npusim.hccl.communicator import Communicator, Unconnected
from npusim.integration.adapters import adapter, declared_in
from npusim.numerics.dtypes import HALVES
from npusim.numerics.preconditions import has_values, require_dtype, require_range, require_shape
from npusim.ops.collective.products import multiply
from npusim.ops.collective.sequence_parallel import scattered
from npusim.ops.costs.calls import FORMULAS
from npusim.ops.quant.operands import Factor
from npusim.target.errors import require

_FACTORS = "Tensor input1, Tensor input2, Tensor? biasOpt, Tensor(a!) output"
_DOMAIN = "int rank, int rankSize, str commDomain"
_SHAPES = "input1[_,_] input2[_,_] output[_,_]"

_domains: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[str, Communicator]] = weakref.WeakKeyDictionary()


def _domain(like: Tensor, rank: int, size: int, name: str) -> Communicator:
    require_range("rank", rank, 0, size - 1)
    if not has_values(like):
        return Unconnected(size, rank)
    require(dist.is_initialized(), "The ranks of a domain meet through torch.distributed. Call init_process_group.")
    world = dist.distributed_c10d._get_default_group()
    key, known = f"lcal/{os.environ.get('GROUP_RANK')}/{name}/{size}", _domains.setdefault(world, {})
    if key not in known:
        store = dist.PrefixStore(key, world.get_group_store())
        known[key] = Communicator(store, rank, range(size), dist.default_pg_timeout)
    require(known[key].rank == rank, f"rank is {rank}, but this process is rank {known[key].rank} of domain {name!r}")
    return known[key]


def _product(left: Tensor, right: Tensor) -> Tensor:
    """As the extension does, this takes `right` for transposed only if it does not fit as it is."""
    require_dtype(HALVES, input1=left)
    return multiply(Factor("input1", left), Factor("input2", right if left.shape[1] == right.shape[0] else right.T))


def _finish(output: Tensor, sums: Tensor, bias: Tensor | None) -> None:
    require_shape("output", output, *sums.shape)
    require_dtype(HALVES, output=output, biasOpt=bias)
    require(bias is None or bias.numel() == sums.shape[1], f"biasOpt must have {sums.shape[1]} elements")
    output.copy_(sums if bias is None else sums + bias.flatten())


@adapter(f"lcal::pure_matmul({_FACTORS}, {_DOMAIN}) -> ()", shapes=_SHAPES, hints=("rank", "rankSize", "commDomain"))
def pure_matmul(input1: Tensor, input2: Tensor, biasOpt: Tensor | None, output: Tensor) -> None:
    """This rank's product."""
    _finish(output, _product(input1, input2), biasOpt)


@adapter(f"lcal::matmul_all_reduce({_FACTORS}, {_DOMAIN}) -> ()", shapes=_SHAPES)
def matmul_all_reduce(
    input1: Tensor, input2: Tensor, biasOpt: Tensor | None, output: Tensor, rank: int, rankSize: int, commDomain: str
) -> None:
    """The sum of all ranks' products."""
    group = _domain(input1, rank, rankSize, commDomain)
    _finish(output, group.all_reduce(_product(input1, input2), collective="matmul_all_reduce"), biasOpt)


@adapter(f"lcal::matmul_reduce_scatter({_FACTORS}, {_DOMAIN}) -> ()", shapes=_SHAPES)
def matmul_reduce_scatter(
    input1: Tensor, input2: Tensor, biasOpt: Tensor | None, output: Tensor, rank: int, rankSize: int, commDomain: str
) -> None:
    """This rank's rows of the sum of all ranks' products."""
    group = _domain(input1, rank, rankSize, commDomain)
    _finish(output, scattered(group, _product(input1, input2), "matmul_reduce_scatter"), biasOpt)


@adapter(f"lcal::all_gather_matmul({_FACTORS}, {_DOMAIN}) -> ()", shapes=_SHAPES)
@adapter(f"lcal::all_gather_matmul_v2({_FACTORS}, Tensor(b!) commOutput, {_DOMAIN}) -> ()", shapes=_SHAPES)
def all_gather_matmul(
    input1: Tensor,
    input2: Tensor,
    biasOpt: Tensor | None,
    output: Tensor,
    rank: int,
    rankSize: int,
    commDomain: str,
    commOutput: Tensor | None = None,
) -> None:
    """The product of all ranks' rows, which `commOutput` receives."""
    rows = _domain(input1, rank, rankSize, commDomain).all_gather(input1, "all_gather_matmul").flatten(0, 1)
    _finish(output, _product(rows, input2), biasOpt)
    if commOutput is not None:
        require_shape("commOutput", commOutput, *rows.shape)
        commOutput.copy_(rows)


def _operations(arguments: Arguments, outputs: object) -> int:
    """The product has the rows after a gather, and those before a scatter."""
    return 2 * max(len(arguments["input1"]), len(arguments["output"])) * arguments["input2"].numel()


FORMULAS.update({declared.qualified_name: ("input1", _operations) for declared in declared_in("lcal")})
