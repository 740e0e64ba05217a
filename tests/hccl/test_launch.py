"""Whole jobs, started as users start them."""

import json
import os
import re
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from ranks import LOOPBACK

from npusim.tools import cli

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_fsdp2.py"
JOIN = """
import os, sys
import torch, torch_npu
import torch.distributed as dist
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
rank = dist.get_rank()
"""


@pytest.fixture
def script(tmp_path):
    def write(*parts):
        (tmp_path / "job.py").write_text("".join(map(textwrap.dedent, parts)))
        return tmp_path / "job.py"

    return write


@pytest.fixture
def start():
    def launch(*arguments):
        command, pipe = [sys.executable, "-m", *map(str, arguments)], subprocess.PIPE
        jobs.append(subprocess.Popen(command, env=os.environ | LOOPBACK, stdout=pipe, stderr=pipe, text=True))
        return jobs[-1]

    jobs = []
    yield launch
    for job in jobs:
        job.terminate()  # a launcher passes this on to its ranks
        job.wait()


def without_gloo(printed):
    """Torch 2.9 announces each connection."""
    return re.sub(r"\[Gloo\].*\n", "", printed)


def output(job, status=0):
    printed, errors = job.communicate(timeout=600)
    assert job.returncode == status, errors
    return without_gloo(printed)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_the_example_reaches_the_weights_of_one_process(start):
    printed = output(start("npusim", "run", "--chip", "910_93", "--nproc", 2, EXAMPLE, "--steps", 3))
    assert "2 ranks on Ascend910_93" in printed and "The weights match" in printed


@pytest.mark.parametrize(
    ("options", "message"), [(["--nproc=0"], "from 1 up"), (["--nproc=3", "--devices=2"], "raise --devices")]
)
def test_a_number_of_ranks_that_cannot_run(options, message, capsys):
    with pytest.raises(SystemExit):
        cli.main(["run", *options, str(EXAMPLE)])
    assert message in capsys.readouterr().err


def test_check_passes_over_refusals_and_names_both_sides_of_a_disagreement(start, script, tmp_path):
    job = script(
        JOIN,
        """
        assert sys.argv[1:] == ["--n", "-m"]
        dist.all_reduce(total := torch.ones(2, 3).npu().t())
        assert total.sum().item() == 12
        dist.all_reduce(torch.ones(2 + rank, 3 - rank).npu())
        for dtype in (torch.float16, torch.int32)[rank], torch.int8:
            try:
                dist.all_reduce(torch.ones(1, dtype=dtype).npu())
            except RuntimeError:
                assert dtype != torch.int8
        dist.broadcast(total.contiguous(), 0) if rank else dist.barrier()
        """,
    )
    report = tmp_path / "report.json"
    output(start("npusim", "check", "--json", report, "--nproc", 2, job, "--n", "-m"), status=2)
    findings = sorted(json.loads(report.read_text())["findings"], key=lambda finding: finding["line"])
    assert [finding["rule"] for finding in findings] == [
        f"hccl.{name}" for name in ("contiguous", "shape_mismatch", "mismatch", "mismatch")
    ]
    assert findings[0]["ranks"] == [0, 1]
    sides = (
        ("[2, 3]", "[3, 2]"),
        ("float16[1]", "int32[1]"),
        ("calls barrier", "calls broadcast from 0 of float32[3, 2]"),
    )
    for finding, (first, second) in zip(findings[1:], sides):
        ours, theirs = finding["message"].split(", and rank 1")
        assert first in ours and second in theirs


def test_two_nodes(start, script):
    job = script(
        JOIN,
        """
        node = torch.tensor([float(os.environ["GROUP_RANK"])]).npu()
        dist.all_gather_into_tensor(nodes := torch.empty(2).npu(), node)
        print(rank, nodes.device, nodes.tolist())
        dist.destroy_process_group()
        """,
    )
    where = "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    launchers = "torch.distributed.run", "torch_npu.distributed.run"
    nodes = [start(launcher, *where, f"--node-rank={node}", job) for node, launcher in enumerate(launchers)]
    assert [output(node) for node in nodes] == ["0 npu:0 [0.0, 1.0]\n", "1 npu:0 [0.0, 1.0]\n"]


def test_accelerate_launch(start, script):
    pytest.importorskip("accelerate")
    job = script("""
        import copy
        import accelerate, torch

        def train(model, optimizer, batches, backward):
            for x, y in batches:
                backward(torch.nn.functional.mse_loss(model(x), y))
                optimizer.step()
                optimizer.zero_grad()

        torch.manual_seed(0)
        accelerator = accelerate.Accelerator()
        data = torch.utils.data.TensorDataset(torch.randn(16, 3), torch.randn(16, 2))
        alone = copy.deepcopy(model := torch.nn.Linear(3, 2))
        ours, theirs = (
            (each, torch.optim.SGD(each.parameters(), 0.1), torch.utils.data.DataLoader(data, size))
            for each, size in ((model, 4), (alone, 8))
        )
        train(*accelerator.prepare(*ours), accelerator.backward)
        train(*theirs, torch.Tensor.backward)
        torch.testing.assert_close(model.weight.cpu(), alone.weight)
        accelerator.print(accelerator.distributed_type.value, torch.distributed.get_backend(), model.weight.device)
        accelerator.end_training()
    """)
    where = "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"
    launch = "npusim", "run", "-m", "accelerate.commands.launch", "--num_processes=2", *where, job
    assert output(start(*launch)) == "MULTI_NPU hccl npu:0\n"


def test_a_rank_outlives_the_tensors_that_it_queued(run_python):
    printed = run_python(
        """
        import multiprocessing
        import torch, torch_npu
        import torch.distributed as dist

        def answer():
            dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
            answers.put(torch.ones(2).npu().cpu())
            returning.set()

        context = multiprocessing.get_context("fork")
        answers, returning = context.Queue(), context.Event()
        (rank := context.Process(target=answer)).start()
        returning.wait()
        rank.join(0.5)
        print(answers.get().tolist())
    """,
        **LOOPBACK,
    ).stdout
    assert without_gloo(printed) == "[1.0, 1.0]\n"
