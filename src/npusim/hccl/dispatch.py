"""Kernels for the `c10d::` operators, through which every collective on `npu` tensors passes, from Python or C++."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npusim.device import compat, dry_runs, options
from npusim.device.calls import call_by_name, tensors_in
from npusim.hccl import bypass, collectives, lingering
from npusim.hccl.backend import ProcessGroupHCCL, backend_of
from npusim.hccl.reduction import Reduction
from npusim.hccl.rules import require
from npusim.hccl.work import Work, raise_unseen_error
from npusim.rules.rule import muted
from npusim.target import machine
from npusim.target.chips import A2_A3
from npusim.target.errors import Code

Tensors = Sequence[Tensor]
Lists = Sequence[Tensors]
Handler = Callable[..., Work | Tensors]

_HANDLERS: dict[str, Handler] = {}

observers: list[Callable[..., None]] = []  # a slot for `npusim check` and `size`, which are shown each collective


def _handles(function: Handler) -> Handler:
    """A handler has its operator's name, and takes `hccl` and schema arguments by name. It returns the outputs."""
    _HANDLERS[function.__name__] = function
    return function


def _single(tensors: Sequence[Any]) -> Any:
    require(tensors, "Tensor list must be nonempty")
    require(len(tensors) == 1, "Tensor list mustn't be larger than the number of available NPUs: one per process")
    return tensors[0]


@_handles
def allreduce_(hccl: ProcessGroupHCCL, tensors: Tensors, reduce_op: Reduction) -> Tensors:
    collectives.all_reduce(hccl.communicator, [_single(tensors)], reduce_op)
    return tensors


@_handles
def allreduce_coalesced_(hccl: ProcessGroupHCCL, tensors: Tensors, reduce_op: Reduction) -> Tensors:
    collectives.all_reduce(hccl.communicator, tensors, reduce_op, coalesced=True)
    return tensors


@_handles
def reduce_(hccl: ProcessGroupHCCL, tensors: Tensors, reduce_op: Reduction, root_rank: int) -> Tensors:
    collectives.reduce(hccl.communicator, _single(tensors), reduce_op, root_rank)
    return tensors


@_handles
def broadcast_(hccl: ProcessGroupHCCL, tensors: Tensors, root_rank: int) -> Tensors:
    collectives.broadcast(hccl.communicator, _single(tensors), root_rank)
    return tensors


@_handles
def allgather_(hccl: ProcessGroupHCCL, output_tensors: Lists, input_tensors: Tensors) -> Tensors:
    collectives.all_gather(hccl.communicator, _single(output_tensors), _single(input_tensors))
    return output_tensors[0]


@_handles
def _allgather_base_(hccl: ProcessGroupHCCL, output_tensor: Tensor, input_tensor: Tensor) -> Tensors:
    collectives.all_gather_tensor(hccl.communicator, output_tensor, input_tensor)
    return [output_tensor]


@_handles
def allgather_into_tensor_coalesced_(hccl: ProcessGroupHCCL, outputs: Tensors, inputs: Tensors) -> Tensors:
    for output, tensor in zip(outputs, inputs, strict=True):
        collectives.all_gather_tensor(hccl.communicator, output, tensor, coalesced=True)
    return outputs


@_handles
def reduce_scatter_(
    hccl: ProcessGroupHCCL, output_tensors: Tensors, input_tensors: Lists, reduce_op: Reduction
) -> Tensors:
    collectives.reduce_scatter(hccl.communicator, _single(output_tensors), _single(input_tensors), reduce_op)
    return output_tensors


@_handles
def _reduce_scatter_base_(
    hccl: ProcessGroupHCCL, output_tensor: Tensor, input_tensor: Tensor, reduce_op: Reduction
) -> Tensors:
    collectives.reduce_scatter_tensor(hccl.communicator, output_tensor, input_tensor, reduce_op)
    return [output_tensor]


@_handles
def reduce_scatter_tensor_coalesced_(
    hccl: ProcessGroupHCCL, outputs: Tensors, inputs: Tensors, reduce_op: Reduction
) -> Tensors:
    for output, tensor in zip(outputs, inputs, strict=True):
        collectives.reduce_scatter_tensor(hccl.communicator, output, tensor, reduce_op, coalesced=True)
    return outputs


@_handles
def gather_(hccl: ProcessGroupHCCL, output_tensors: Lists, input_tensors: Tensors, root_rank: int) -> Tensors:
    native = options.uses_compatible_impl() and machine.chip().family in A2_A3
    outputs = output_tensors[0] if output_tensors else []
    collectives.gather(hccl.communicator, outputs, _single(input_tensors), root_rank, emulated=not native)
    return outputs


@_handles
def scatter_(hccl: ProcessGroupHCCL, output_tensors: Tensors, input_tensors: Lists, root_rank: int) -> Tensors:
    inputs = input_tensors[0] if input_tensors else []
    collectives.scatter(hccl.communicator, _single(output_tensors), inputs, root_rank)
    return output_tensors


@_handles
def alltoall_(hccl: ProcessGroupHCCL, output_tensors: Tensors, input_tensors: Tensors) -> Tensors:
    collectives.all_to_all(hccl.communicator, output_tensors, input_tensors)
    return output_tensors


@_handles
def alltoall_base_(
    hccl: ProcessGroupHCCL, output: Tensor, input: Tensor, output_split_sizes: list[int], input_split_sizes: list[int]
) -> Tensors:
    collectives.all_to_all_tensor(hccl.communicator, output, input, output_split_sizes, input_split_sizes)
    return [output]


@_handles
def barrier(hccl: ProcessGroupHCCL, timeout: int = -1) -> Tensors:
    hccl.communicator.barrier(timedelta(milliseconds=timeout) if timeout > 0 else None)
    raise_unseen_error()
    return []


@_handles
def send(hccl: ProcessGroupHCCL, tensors: Tensors, dst: int) -> Work:
    return hccl.transfer(_single(tensors), dst, sending=True)


@_handles
def recv_(hccl: ProcessGroupHCCL, tensors: Tensors, src: int) -> Work:
    return hccl.transfer(_single(tensors), src, sending=False)


@_handles
def recv_any_source_() -> Tensors:
    require(False, "ProcessGroupHCCL does not support recv from any source: give `src`", Code.NOT_SUPPORT)
    return []


@_handles
def allgather_coalesced_() -> Tensors:
    require(False, "Backend hccl does not support allgather_coalesced: gather each tensor", Code.NOT_SUPPORT)
    return []


def _reduction(boxed: Any) -> Reduction:
    name = dist.ReduceOp.RedOpType(compat.reduce_op_code(boxed)).name  # type: ignore[call-arg]
    return Reduction.of(bypass.current_reduce_op()) if name == "PREMUL_SUM" else Reduction(name)


def _kernel(name: str, handler: Handler, key: str) -> Callable[..., Any]:
    operator = getattr(torch.ops.c10d, name).default
    parameters = [argument.name for argument in operator._schema.arguments]
    returns_first_argument = len(operator._schema.returns) == 2
    for_other_backends = torch.library.get_kernel(operator, key)
    on_host = key == "CPU"

    def kernel(keys: torch._C.DispatchKeySet, *args: Any) -> Any:
        arguments = dict(zip(parameters, args))
        hccl = arguments["hccl"] = backend_of(
            dist.ProcessGroup.unbox(arguments["process_group"]), "cpu" if on_host else "npu"
        )
        if hccl is None:
            return for_other_backends.call_boxed(keys, *args)
        if not on_host and (dry_run := dry_runs.of_call(arguments)):  # the other ranks need not be at this call now
            dry_run.issued(operator, args, {}, None)
            finished = Work(tensors_in(args[0])).for_dispatcher()
            return (args[0], finished) if returns_first_argument else finished
        if "reduce_op" in arguments:
            arguments["reduce_op"] = _reduction(arguments["reduce_op"])
        # A default device must not reach the CPU buffers.
        with torch._C.DisableTorchFunction(), muted() if on_host else contextlib.nullcontext():
            result = call_by_name(handler, arguments)
        work = hccl.issued(result if isinstance(result, Work) else Work(result))
        handed_back = bypass.hand_back(work)
        for observer in () if on_host else observers:
            observer(name, arguments, work, sees_wait=handed_back and hccl._batch is None)
        return (args[0], work.for_dispatcher()) if returns_first_argument else work.for_dispatcher()

    return kernel


@functools.cache
def install(key: str = "PrivateUse1") -> torch.library.Library:
    """Take over from torch's own kernels, which would hand `npu` tensors straight to Gloo.

    `npusim size` takes the CPU's too, when some ranks have no process.
    """
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, handler in _HANDLERS.items():
            library.impl(name, _kernel(name, handler, key), key, with_keyset=True)
    lingering.install()
    return library
