"""transfer_to_npu changes torch for good, so the checks run as one program in an interpreter of their own."""

import os
import subprocess
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch import nn


def check_devices():
    made = [
        torch.ones(1, device="cuda:1"),
        torch.ones(1).cuda(1),
        torch.ones(1).to(torch.device("cuda", 1)),
        torch.ones(1).new_zeros(1, device="cuda:1"),
        torch.randn(1, device="cuda:1", generator=torch.Generator("cuda:1")),
        nn.Linear(1, 1, device="cuda:1").weight,
        nn.Linear(1, 1).cuda(1).weight,
    ]
    assert {(str(tensor.device), tensor.is_cuda) for tensor in made} == {("npu:1", True)}
    assert not torch.ones(1).is_cuda
    assert torch.device("cuda").type == "cuda"
    assert isinstance(torch.default_generator, torch.Generator)
    with torch.device("cuda"):
        assert torch.ones(1).is_npu


def check_runtime():
    assert torch.cuda.is_available() and torch.cuda.device_count() == torch.npu.device_count()
    assert torch.cuda.get_device_name("cuda:0").startswith("Ascend")
    with torch.cuda.device("cuda:1"):
        assert torch.cuda.current_device() == 1
    torch.cuda.manual_seed(5)
    assert torch.cuda.default_generators[0].initial_seed() == 5
    assert torch.cuda.DoubleTensor([1]).dtype == torch.float32
    x, graph = torch.zeros(1).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += 1
    graph.replay()
    assert x.item() == 1


def check_mixed_precision_training():
    model, x = nn.Linear(4, 1).cuda(), torch.randn(8, 4).cuda()
    optimiser, scaler, losses = torch.optim.AdamW(model.parameters(), 0.05), torch.cuda.amp.GradScaler(64), []
    for autocast in (torch.cuda.amp.autocast(), torch.autocast("cuda"), torch.amp.autocast(device_type="cuda")):
        with autocast:
            y = model(x)
        assert y.dtype == torch.float16
        losses.append(y.float().square().mean())
        optimiser.zero_grad()
        scaler.scale(losses[-1]).backward()
        scaler.step(optimiser)
        scaler.update()
    assert losses[-1] < losses[0] and scaler.get_scale() == 64


def check_checkpoints():
    torch.save(torch.ones(1), "cuda.pt")
    assert torch.load("cuda.pt", map_location="cuda:0").is_npu
    assert torch.load("cuda.pt", map_location={"cpu": "cuda:1"}).get_device() == 1


def check_compiling():
    def step(x):
        return x.cuda() + torch.ones(1, device="cuda") + torch.zeros(1).to("cuda")

    assert torch.compile(step, fullgraph=True)(torch.ones(1).cuda()).item() == 2
    assert torch.jit.script(step) is step


def check_profiler():
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as session:
        torch.ones(1).cuda().neg()
    session.export_chrome_trace("trace.json")
    with open("trace.json") as file:
        assert "aten::neg" in file.read()


def check_nccl():
    assert dist.is_nccl_available()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("cuda:0"))
    assert dist.get_backend() == dist.get_backend(dist.new_group(backend="nccl")) == "hccl"
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).cuda(), device_ids=["cuda:0"])
    model(torch.ones(1, 2).cuda()).sum().backward()
    assert model.module.weight.grad.tolist() == [[1, 1]]
    assert dist.init_device_mesh("cuda", (1,)).device_type == "npu"
    dist.destroy_process_group()


def check_chip_rules_still_apply():
    with pytest.warns(UserWarning, match="double dtype"):
        assert torch.ones(1).cuda().double().dtype == torch.float32


CHECKS = {name: check for name, check in globals().items() if name.startswith("check_")}


@pytest.fixture(scope="module")
def finished():
    from ranks import LOOPBACK

    environment = os.environ | LOOPBACK | {"TORCH_TRANSFER_TO_NPU": "1", "NPUSIM_AUTOLOAD": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__]
        return subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("name", CHECKS)
def test_a_cuda_program(finished, name):
    assert name in finished.stdout.split(), finished.stderr


def test_nothing_is_redirected_unasked():
    assert torch.cuda.is_available is not torch.npu.is_available


def test_the_switch_takes_only_0_or_1(run_python):
    assert "Set it to 0 or 1" in run_python("import torch_npu", check=False, TORCH_TRANSFER_TO_NPU="yes").stderr


if __name__ == "__main__":
    import traceback

    for name, check in CHECKS.items():
        try:
            check()
            print(name)
        except BaseException:
            traceback.print_exc()
