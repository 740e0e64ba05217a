"""The mechanism of adapters. Each project's own are tested under projects/."""

import json
import subprocess
import sys
import textwrap

import pytest
import torch
from torch.utils import cpp_extension

import npusim
from npusim.integration import adapters
from npusim.integration.patches import extensions
from npusim.ops.registry import OPERATORS


@pytest.fixture(autouse=True)
def forget_adapters():
    yield
    for name in [name for name in adapters.ADAPTERS if name.startswith("example_")]:
        del adapters.ADAPTERS[name], OPERATORS[name]


def test_an_extension_that_needs_cann_gets_its_adapters(tmp_path):
    (source := tmp_path / "kernel.cpp").write_text('#include <torch/extension.h>\n#include "torch_npu/csrc/x.h"\n')
    module = cpp_extension.load("example_kernels", [str(source)], build_directory=str(tmp_path))
    x = torch.tensor([1.0, 2.0], device="npu", requires_grad=True)
    with pytest.raises(NotImplementedError, match=r'(?s)example_kernels::power .*@npusim.adapter\("example_kernels::'):
        module.power(x, 3)

    @npusim.adapter("example_kernels::power(Tensor x, int n) -> Tensor", gradient=True)
    def power(x, n):
        return x**n

    result = module.power(x, 3)
    result.sum().backward()
    assert result.is_npu and result.tolist() == [1, 8] and x.grad.tolist() == [3, 12]


@pytest.mark.parametrize(
    ("text", "needs"),
    [
        ("#include <vector>\n", False),
        ("#if defined(CANN)\n#include <acl/acl.h>\n#endif\n", False),
        ("#ifdef A\n#endif\n  # include <acl/acl.h>\n", True),
        ('// \xe9\r\n#include "inc/aclnn_common.h"\r\n', True),
    ],
)
def test_only_a_source_that_must_have_cann_is_left_unbuilt(tmp_path, text, needs):
    (tmp_path / "a.cpp").write_bytes(text.encode("latin-1"))
    assert extensions._needs_cann(str(tmp_path / "a.cpp")) == needs


@pytest.mark.parametrize("schema", ["twice(Tensor x) -> Tensor", "example_bad::twice(x)", "npu::npu_swiglu() -> ()"])
def test_a_bad_schema_is_refused(schema):
    with pytest.raises(ValueError, match=r"is not a schema|exists already"):
        npusim.adapter(schema)(lambda x: x)


def test_adapters_load_with_their_project_and_check_lists_those_that_ran(tmp_path):
    (tmp_path / "vllm_ascend").mkdir()
    (tmp_path / "vllm_ascend" / "__init__.py").touch()
    program = """
        import importlib.util, sys, npusim, torch

        for name in ("used", "unused"):
            npusim.adapter(f"_C_ascend::{name}(Tensor x) -> Tensor")(lambda x: x + 1)
        assert not any("integration.projects" in name for name in sys.modules)
        assert not importlib.util.find_spec("fla_npu")
        import vllm_ascend.vllm_ascend_C
        from fla_npu.ops.ascendc import recurrent_kda

        assert torch.ops._C_ascend.used(torch.ones(1, device="npu")).item() == 2
        assert not hasattr(torch.ops._C_ascend, "absent")
        torch.ops._C_ascend.absent
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    command = [sys.executable, "-m", "npusim", "check", "--json", "report.json", "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "_C_ascend::absent is compiled against CANN" in done.stderr
    assert "_C_ascend::used" in done.stdout
    assert json.loads((tmp_path / "report.json").read_text())["runs"][0]["adapters"] == ["_C_ascend::used"]
