import os
import signal
import subprocess
import sys

import pytest

from npusim.device.core import build

# Builds the core as an import would, but stops short of loading it.
BUILD = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("build", sys.argv[1])
spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
print(module.build().read_text())
"""


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUSIM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Installs a shell script as the compiler. In it, $out is the file to write."""

    def install(script):
        path = tmp_path / "compiler.sh"
        path.write_text(f'while [ "$1" != -o ]; do shift; done; out=$2\n{script}\n')
        monkeypatch.setenv("CXX", f"sh {path}")

    return install


def start_builder():
    command = [sys.executable, "-c", BUILD, build.__file__]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)


def test_no_compiler(cold_cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ImportError, match=r"cannot run 'no-such-compiler'.*Install g\+\+"):
        build.build()


def test_a_compiler_that_fails(cold_cache, compiler):
    compiler("echo unknown flag >&2; exit 1")
    with pytest.raises(ImportError, match=r"(?s)needs C\+\+20.*unknown flag"):
        build.build()
    assert not list(cold_cache.glob("*.so"))


def test_a_cache_that_cannot_be_written(cold_cache):
    cold_cache.write_text("a file is in the way")
    with pytest.raises(ImportError, match=r"cannot write its cache folder.*Set NPUSIM_CACHE_DIR"):
        build.build()


def test_torch_versions():
    for version in ("2.9.1", "2.14.0a0+git12345"):
        build.check_torch(version)
    for version in ("2.8.0", "2.15.0", "3.0.0"):
        with pytest.raises(ImportError, match=f"supports torch 2.9 to 2.14, but {version}"):
            build.check_torch(version)


def test_flags_select_another_library(monkeypatch):
    plain = build.library_path()
    monkeypatch.setenv("NPUSIM_CXXFLAGS", "-g")
    assert build.library_path() != plain


@pytest.mark.parametrize("damage", ["", "who", "whale\n"])
def test_a_damaged_library_is_built_again(cold_cache, compiler, damage):
    compiler("echo whole > $out")
    build.build().write_text(damage)
    assert not build.is_whole(build.library_path())
    assert build.build().read_text() == "whole\n"


def test_a_library_that_cannot_be_loaded_is_named(cold_cache, compiler, run_python):
    compiler("echo not a library > $out")
    assert f"Delete {build.library_path()}" in run_python("import torch_npu", check=False).stderr


def test_huaweis_wheel_in_the_same_environment(tmp_path, run_python):
    (tmp_path / "torch_npu-2.9.0.dist-info").mkdir()
    (tmp_path / "torch_npu-2.9.0.dist-info/METADATA").write_text("Name: torch-npu\nVersion: 2.9.0\n")
    done = run_python(f"import sys; sys.path.append({str(tmp_path)!r}); import torch_npu", check=False)
    assert "ImportError: Huawei's torch-npu 2.9.0 is installed" in done.stderr and "pip uninstall" in done.stderr


def test_eight_builders_compile_once_after_one_was_killed(cold_cache, compiler, tmp_path):
    os.mkfifo(tmp_path / "started")
    compiler(f"echo half > $out; echo > {tmp_path}/started; sleep 600")
    doomed = start_builder()
    (tmp_path / "started").read_text()
    compiler("sleep 1; echo whole > $out")
    builders = [start_builder() for _ in range(8)]
    os.killpg(doomed.pid, signal.SIGKILL)
    doomed.communicate()
    outputs = [builder.communicate(timeout=300) for builder in builders]
    assert [out.strip() for out, _ in outputs] == ["whole"] * 8
    assert sum("compiling the core" in err for _, err in outputs) == 1
