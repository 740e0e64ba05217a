"""`npusim provide`, against pip itself."""

import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest

from npusim.target.installation import require_sole_owner
from npusim.tools.provide import parse, provide


def test_pip_finds_the_requirements_met_and_can_undo_it(tmp_path):
    venv.create(tmp_path)
    site, python = Path(sysconfig.get_path("purelib", vars={"base": tmp_path})), tmp_path / "bin" / "python"

    def pip(*arguments):
        return subprocess.run([sys.executable, "-m", "pip", "--python", python, *arguments], capture_output=True)

    (site / "torch_npu").mkdir()
    (site / "torch_npu" / "__init__.py").touch()
    provide(["torch-npu==2.9.0"], site)
    provide(["Torch_NPU==2.10.0.post4", "triton-ascend==3.2.2"], site)
    assert pip("install", "--no-index", "torch-npu==2.10.0.post4", "triton-ascend>=3.2.1").returncode == 0
    code = "from importlib import metadata, util; print(metadata.version('torch_npu'), util.find_spec('triton').origin)"
    version, origin = subprocess.check_output([python, "-I", "-c", code], text=True).strip().split(" ", 1)
    assert version == "2.10.0.post4" and origin.endswith("_provided/triton/__init__.py")
    assert pip("uninstall", "-y", "torch-npu", "triton-ascend").returncode == 0
    assert [path.name for path in site.rglob("*")] == ["torch_npu", "__init__.py"]


def test_a_provided_record_is_no_rival_but_the_real_package_is(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    provide(["torch-npu==2.7.1"], tmp_path)
    assert metadata.version("torch-npu") == "2.7.1"
    require_sole_owner()
    (tmp_path / "torch_npu-2.7.1.dist-info" / "INSTALLER").write_text("pip\n")
    with pytest.raises(ValueError, match="will not overwrite"):
        provide(["triton-ascend", "torch-npu"], tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["torch_npu-2.7.1.dist-info"]
    with pytest.raises(ImportError, match="beside npusim"):
        require_sole_owner()


def test_the_default_version_is_that_of_torch():
    major, minor = metadata.version("torch").split(".")[:2]
    assert parse("torch_npu") == ("torch-npu", f"{major}.{minor}.0")


@pytest.mark.parametrize("text", ["numpy", "torch-npu>=2", "torch-npu==2.*", "torch-npu==../x", "torch-npu[a]", ""])
def test_anything_but_a_name_and_one_version_is_refused(text):
    with pytest.raises(ValueError, match="==VERSION"):
        parse(text)


def test_a_pin_may_be_pasted_from_a_project_that_writes_three_signs():
    assert parse("triton-ascend===3.6.0+dev1") == ("triton-ascend", "3.6.0+dev1")
