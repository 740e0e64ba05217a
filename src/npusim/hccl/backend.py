"""`ProcessGroupHCCL`: the object behind `group._get_backend(torch.device("npu"))`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist

from npusim.device import absence, compat, dry_runs
from npusim.hccl import collectives, sparing
from npusim.hccl.communicator import Communicator
from npusim.hccl.point_to_point import Channel, Loop
from npusim.hccl.reduction import SUM, Reduction
from npusim.hccl.rules import check_tensors, require
from npusim.hccl.window import Window, registered
from npusim.hccl.work import Work
from npusim.target.errors import Code

_TEXT_SETTINGS = ("group_name", "hccl_algo", "hccl_retry_enable", "hccl_retry_params", "hccl_buffer_name")
_NUMBER_SETTINGS = (
    "hccl_buffer_size",
    "hccl_op_expansion_mode",
    "hccl_exec_timeout",
    "hccl_world_rank_id",
    "hccl_job_id",
    "hccl_sdma_qos",
    "qos_traffic_class",
    "qos_service_level",
)

# Start-up fills this slot with what programs that use no `hccl` group should not pay for.
before_first_group: list[Callable[[], object]] = []

# Torch keeps only the C++ half of a backend alive. This keeps the Python half, until its group is shut down.
_open: list["ProcessGroupHCCL"] = []


@dataclass
class Options:
    """`hccl_config["group_name"]` names the communicator. The other settings tune hardware, and are only stored."""

    hccl_config: dict[str, int | str] = field(default_factory=dict)
    is_high_priority_stream: bool = False
    op_timeout: timedelta = timedelta(0)
    global_ranks_in_group: list[int] = field(default_factory=list)
    group_id: str = ""
    backend: str = "hccl"
    _timeout: timedelta = dist.default_pg_timeout

    def _validate(self) -> None:
        for names, kind, word in ((_TEXT_SETTINGS, str, "string"), (_NUMBER_SETTINGS, int, "int")):
            for name in self.hccl_config.keys() & names:
                require(isinstance(self.hccl_config[name], kind), f"Value type of {name} should be {word}.", Code.TYPE)


def _through_dispatcher(name: str) -> Callable[..., Any]:
    def method(self: "ProcessGroupHCCL", *args: Any, **kwargs: Any) -> Any:
        front = dist.ProcessGroup(self.communicator.store, self.rank(), self.size())
        front._register_backend(torch.device("npu"), dist.ProcessGroup.BackendType.CUSTOM, self)
        return getattr(front, name)(*args, **kwargs)

    return method


def _issue(name: str, start: Callable[[], Work | None], outputs: Sequence[torch.Tensor]) -> Work:
    """For a collective that only HCCL has, and so no operator of torch's carries."""

    def run() -> Work:
        with torch._C.DisableTorchFunction():
            return start() or Work(outputs)

    if dry_run := dry_runs.of_call({"outputs": outputs}):
        dry_run.postponed(name, lambda: run().wait(), outputs)
        return Work(outputs)
    return run()


class ProcessGroupHCCL(dist.ProcessGroupGloo):
    """Gloo is the only `Backend` that Python can subclass, so the base is an idle one."""

    Options = Options  # type: ignore[assignment]
    supports_splitting = False
    supports_coalescing = True

    def __init__(self, store: dist.Store, rank: int, size: int, options: Any = None, timeout: Any = None) -> None:
        if not isinstance(options, Options):
            options = Options(_timeout=options or timeout or dist.default_pg_timeout)
        options._validate()
        super().__init__(*compat.idle_gloo_arguments(rank, size, options._timeout))
        while before_first_group:
            before_first_group.pop(0)()
        self._options = options
        self._store, self._rank, self._size = store, rank, size
        self._channels: dict[int, Channel] = {}
        self._comm_name = ""
        self._batch: list[Work] | None = None
        _open.append(self)

    @cached_property
    def communicator(self) -> Communicator:
        kind, ranks = sparing.Sparing if absence.kept_elements else Communicator, self._options.global_ranks_in_group
        return kind(self._store, self._rank, ranks or range(self._size), self._options._timeout)

    @property
    def options(self) -> Any:
        return self._options

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return "hccl"

    _get_backend_name = name

    def get_hccl_comm_name(self, rankid: int, *args: Any, init_comm: bool = True) -> str:
        """The name by which fused operators such as `npu_mm_all_reduce_base` find this group."""
        require(rankid >= 0, f"Invalid rank {rankid}", Code.VALUE)
        if not self._comm_name and (init_comm or self.communicator.calls):
            default = f"group_name_{self._options.group_id}"
            self._comm_name = str(self._options.hccl_config.get("group_name", default))
        return self._comm_name

    def _set_hccl_comm_name(self, name: str) -> None:
        require(0 < len(name) < 128, f"The length of the name must be between 1 and 127: {name!r}", Code.VALUE)
        require(self._comm_name in ("", name), f"The group has already set the name {self._comm_name!r}", Code.VALUE)
        self._comm_name = name

    def _get_sequence_number_for_group(self) -> int:
        return self.communicator.calls

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = self.communicator.timeout = timeout

    set_timeout = _set_default_timeout

    def abort_hccl_comm(self, reason: str | None = None) -> None:
        """Drop the connections. The next call makes new ones."""
        self.communicator.gloo = None
        self._channels.clear()

    def shutdown(self) -> None:
        self.abort_hccl_comm()
        if self.communicator.window:
            self.communicator.window.close()
        if self in _open:
            _open.remove(self)

    abort = shutdown

    def _window_register_and_exchange(self, window_size: int, peer_ranks: Sequence[int]) -> None:
        """Set memory aside for `npu_attention_to_ffn` and `npu_ffn_to_attention` on those ranks to write into."""
        group = self.communicator
        require(window_size > 0, f"Window memory must be greater than 0, but is {window_size}")
        require(not group.window, "Window memory cannot be registered repeatedly.", Code.UNAVAIL)
        require(all(0 <= peer < group.size for peer in peer_ranks), f"Invalid rank among {peer_ranks}", Code.VALUE)
        group.window = Window(group.store, group.rank, window_size, peer_ranks, group.timeout)

    def _get_window_mem(self) -> torch.Tensor:
        return registered(self.communicator.window).memory

    def _start_coalescing(self) -> None:
        self._batch = []

    def _end_coalescing(self) -> Work:
        batch, self._batch = self._batch, None
        return Work.of_all(batch or [])

    def issued(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.append(work)
        return work

    def transfer(self, tensor: torch.Tensor, peer: int, *, sending: bool) -> Work:
        check_tensors([tensor])
        require(0 <= peer < self.size(), f"Invalid peer rank {peer} in a group of {self.size()}", Code.VALUE)
        if peer not in self._channels:
            kind = Channel if sparing.is_played(self.communicator.global_ranks[peer]) else sparing.Nowhere
            self._channels[peer] = (Loop if peer == self.rank() else kind)(self.communicator, peer)
        channel, host = self._channels[peer], collectives.twin(tensor)
        return channel.send(host) if sending else channel.receive(host, tensor)

    def batch_isend_irecv(self, op_type: Sequence[str], tensors: Sequence[torch.Tensor], peers: Sequence[int]) -> Work:
        require({*op_type} <= {"isend", "irecv"}, f"Each operation must be isend or irecv, not {op_type}")
        calls = list(zip(op_type, tensors, peers, strict=True))

        def start() -> Work:
            return Work.of_all([self.transfer(tensor, peer, sending=op == "isend") for op, tensor, peer in calls])

        return _issue("batch_isend_irecv", start, tensors)

    def all_gather_into_tensor_uneven(
        self, output: torch.Tensor, input: torch.Tensor, output_split_sizes: Sequence[int] = (), opts: Any = None
    ) -> Work:
        work = partial(collectives.all_gather_tensor, self.communicator, output, input, output_split_sizes)
        return _issue("all_gather_into_tensor_uneven", work, [output])

    def reduce_scatter_tensor_uneven(
        self, output: torch.Tensor, input: torch.Tensor, input_split_sizes: Sequence[int] = (), opts: Any = None
    ) -> Work:
        reduction = Reduction.of(opts.reduceOp) if opts else SUM
        work = partial(
            collectives.reduce_scatter_tensor, self.communicator, output, input, reduction, input_split_sizes
        )
        return _issue("reduce_scatter_tensor_uneven", work, [output])

    def barrier(self, opts: Any = None) -> Work:
        self.communicator.barrier()
        return Work([])

    allreduce = _through_dispatcher("allreduce")
    allreduce_coalesced = _through_dispatcher("allreduce_coalesced")
    reduce = _through_dispatcher("reduce")
    broadcast = _through_dispatcher("broadcast")
    allgather = _through_dispatcher("allgather")
    allgather_coalesced = _through_dispatcher("allgather_coalesced")
    _allgather_base = _through_dispatcher("_allgather_base")
    reduce_scatter = _through_dispatcher("reduce_scatter")
    _reduce_scatter_base = _through_dispatcher("_reduce_scatter_base")
    gather = _through_dispatcher("gather")
    scatter = _through_dispatcher("scatter")
    alltoall = _through_dispatcher("alltoall")
    alltoall_base = _through_dispatcher("alltoall_base")
    send = _through_dispatcher("send")
    recv = _through_dispatcher("recv")
    recv_anysource = _through_dispatcher("recv_anysource")


def backend_of(group: dist.ProcessGroup, device_type: str = "npu") -> ProcessGroupHCCL | None:
    if not any(device.type == device_type for device in group._device_types):
        return None
    backend = group._get_backend(torch.device(device_type))
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    return backend if isinstance(backend, ProcessGroupHCCL) else None


def backend_named(name: str) -> ProcessGroupHCCL:
    named = [backend for backend in _open if backend.get_hccl_comm_name(0, init_comm=False) == name != ""]
    require(
        named,
        f"No HCCL communicator is called {name!r}. "
        "hcom and group_ep come from group._get_backend(torch.device('npu')).get_hccl_comm_name(rank).",
        Code.NOT_FOUND,
    )
    return named[-1]


def communicator_named(name: str) -> Communicator:
    return backend_named(name).communicator


def create_backend(group: Any, options: object) -> ProcessGroupHCCL:
    """What `init_process_group` and `new_group` call."""
    settings = vars(options) if isinstance(options, Options) else {}
    ours = {"_timeout": group.timeout, "global_ranks_in_group": group.global_ranks_in_group, "group_id": group.group_id}
    return ProcessGroupHCCL(group.store, group.group_rank, group.group_size, Options(**settings | ours))
