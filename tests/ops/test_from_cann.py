"""The rules that come from CANN's own repositories are in one folder, and npusim works without it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import npusim
from npusim.integration.catalogue import every_rule
from npusim.rules.sources import Evidence, evidence_of

TESTS = Path(__file__).parents[1]


@pytest.fixture
def without(tmp_path):
    """The path of a copy of both packages from which the folder has been deleted."""
    for package in ("npusim", "torch_npu"):
        shutil.copytree(Path(npusim.__file__).parents[1] / package, tmp_path / package)
    shutil.rmtree(tmp_path / "npusim/ops/from_cann")
    return str(tmp_path)


def test_deleting_the_folder_removes_all_of_those_rules_and_no_others(without, run_python):
    done = run_python(
        """
        import torch, torch_npu
        from npusim.integration.catalogue import every_rule
        from npusim.rules.sources import Evidence, evidence_of

        for rule in every_rule().values():
            assert Evidence.CANN not in map(evidence_of, (rule.source, *rule.further_sources)), rule.id
        layer, x = torch.nn.Linear(2, 1).npu(), torch.full((2, 2), 1.5).npu()
        layer(x).sum().backward()
        assert layer.weight.grad.tolist() == [[3, 3]]
        assert torch.tensor([1.5], dtype=torch.float64).npu().trunc().item() == 1
        assert torch_npu.npu_fused_matmul(x, x).tolist() == [[4.5, 4.5]] * 2
        print(*every_rule())
        """,
        PYTHONPATH=without,
    )
    others = {rule.id for rule in every_rule().values() if evidence_of(rule.source) is not Evidence.CANN}
    assert set(done.stdout.split()) == others


def test_a_missing_tensor_is_named_before_those_rules_read_it(use_chip):
    use_chip("310P")
    x, scale, ends = torch.ones(1, 16).half().npu(), torch.ones(1, 16).npu(), torch.tensor([1]).npu()
    with pytest.raises(RuntimeError, match="needs a tensor for quantized_weight, not None"):
        torch.ops.npu.npu_quant_grouped_matmul_dequant(x, None, scale, ends)


@pytest.mark.slow
def test_the_other_rules_keep_their_proofs(without, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", without)
    command = [sys.executable, "-m", "pytest", "-q", "-k", "not clause", TESTS / "tools/proofs/test_proofs.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200, check=False)
    assert done.returncode == 0, done.stdout
