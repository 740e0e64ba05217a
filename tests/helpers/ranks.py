"""Run a test function on several ranks. They fork from one process that has done the slow imports."""

import functools
import multiprocessing
import os
import runpy
import socket
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import to_cpu, to_npu
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

import torch_npu
from npusim.target import machine

LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
_DEADLINE_SECONDS = 240

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["pytest", "torch_npu", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"]
)


def _rank_main(file, name, rank, size, folder, backend, chip, timeout):
    os.environ.update(LOOPBACK, NPUSIM_CHIP=chip)
    os.chdir(folder)
    machine.chip.cache_clear()
    torch.set_num_threads(1)
    try:
        body = runpy.run_path(file)[name].body
        torch.npu.set_device(rank)
        torch.manual_seed(0)
        store = f"file://{folder}/store"
        dist.init_process_group(backend, store, timedelta(seconds=timeout), world_size=size, rank=rank)
        body(rank, size)
    except BaseException:
        Path(folder, f"error-{time.monotonic_ns()}").write_text(f"Rank {rank}:\n{traceback.format_exc()}")
        raise SystemExit(1) from None


def on_ranks(*sizes, backend="hccl", chip="910B", timeout=120):
    """Turn `test(rank, size)` into a test for each size. The ranks share a seed and an empty working directory."""

    def decorate(body):
        @pytest.mark.parametrize("size", sizes)
        def test(size):
            with tempfile.TemporaryDirectory() as folder:
                where, how = (body.__code__.co_filename, body.__name__), (size, folder, backend, chip, timeout)
                ranks = [_context.Process(target=_rank_main, args=(*where, rank, *how)) for rank in range(size)]
                for process in ranks:
                    process.start()
                deadline = time.monotonic() + _DEADLINE_SECONDS
                while time.monotonic() < deadline and {None} <= {process.exitcode for process in ranks} <= {None, 0}:
                    time.sleep(0.02)
                codes = [process.exitcode for process in ranks]
                for process in ranks:
                    process.kill()
                    process.join()
                if codes != [0] * size:
                    errors = [path.read_text() for path in sorted(Path(folder).glob("error-*"))]
                    pytest.fail("\n".join([f"exit codes {codes}", *errors[:1]]), pytrace=False)

        test.body = body
        return test

    return decorate


def same(found, expected, **tolerances):
    """Exact unless told otherwise. `found` must be on the device."""
    assert found.is_npu
    torch.testing.assert_close(found.cpu(), expected, **(tolerances or {"rtol": 0, "atol": 0}))


def hcom(group=None):
    """The name by which fused operators find a group."""
    return (group or dist.group.WORLD)._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())


def run_fused(name, *args, **kwargs):
    """Run an operator that communicates, check its Meta kernel against it, and return its results on the CPU."""
    args, kwargs = to_npu((args, kwargs))
    results = getattr(torch_npu, name)(*args, **kwargs)
    with FakeTensorMode() as mode:
        args, kwargs = tree_map_only(torch.Tensor, mode.from_tensor, (args, kwargs))
        inferred = getattr(torch_npu, name)(*args, **kwargs)
    outline = functools.partial(tree_map_only, torch.Tensor, lambda tensor: (tensor.shape, tensor.dtype, tensor.device))
    assert outline(inferred) == outline(results), f"Meta gives {outline(inferred)} for {outline(results)}"
    return to_cpu(results)


def refused(pattern, call, *args, error=RuntimeError, **kwargs):
    with pytest.raises(error, match=f"(?s){pattern}"):
        call(*args, **kwargs)
