"""Every change to torch is made in one package, and leaves the CPU alone."""

import pytest
import torch
from support import printed
from torch import nn

CHANGES = """
    import importlib, sys, torch, torch._dynamo, torch.distributed.nn.functional

    def is_torchs(name):
        return str(name).split(".")[0] == "torch"

    def attributes():
        modules = [module for module in list(sys.modules.values()) if is_torchs(getattr(module, "__name__", ""))]
        classes = [value for module in modules for value in vars(module).values() if issubclass(type(value), type)]
        classes = [each for each in classes if is_torchs(each.__module__)]
        return {(owner, name): value for owner in modules + classes for name, value in list(vars(owner).items())}

    def is_ours(value):
        function = value.__func__ if type(value) in (staticmethod, classmethod) else value
        file = function.__code__.co_filename if type(function) is type(is_ours) else ""
        return "/npusim/" in file or "/torch_npu/" in file

    for name in ("eager", "compiler", "extensions", "groups"):
        module = importlib.import_module(f"npusim.integration.patches.{name}")
        vars(module).update({key: lambda *args: None for key in vars(module) if key.startswith("apply")})
    import torch_npu
    torch.distributed.init_process_group("hccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.ones(1, device="npu")
    print(sorted(f"{owner.__name__}.{name}" for (owner, name), value in attributes().items() if is_ours(value)))
"""


def test_without_the_patches_nothing_of_torchs_is_replaced(run_python):
    assert printed(run_python(CHANGES, GLOO_SOCKET_IFNAME="lo")) == "[]\n"


@pytest.mark.filterwarnings("ignore:.*(nested tensors|torch.jit.script)")
def test_only_the_device_leaves_the_attention_fast_path():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(1, 3, 8), torch.tensor([[False, False, True]])
    torch.npu.init()
    with torch.no_grad():
        on_cpu = model(x, src_key_padding_mask=padding)
        scripted = torch.jit.script(model.layers[0])(x)
        compiled = torch.compile(model.layers[0], backend="eager", fullgraph=True)(x)
        on_npu = model.npu()(x.npu(), src_key_padding_mask=padding.npu()).cpu()
    assert torch.backends.mha.get_fastpath_enabled()
    assert not on_cpu[0, 2].any() and on_npu[0, 2].any()  # nested tensors give zeros for padding
    torch.testing.assert_close(on_npu[0, :2], on_cpu[0, :2])
    torch.testing.assert_close(scripted, compiled)
