import os
import subprocess
import sys
import textwrap

import pytest
import torch

import torch_npu  # noqa: F401
from npusim.device import options
from npusim.device.plans import replan
from npusim.rules import notices
from npusim.target import machine


@pytest.fixture(autouse=True)
def fresh_settings():
    """Each test starts from the same seed and the default options, with no warning spent."""
    torch.manual_seed(0)
    notices._warned.clear()
    yield
    if options.values:
        options.values.clear()
        replan()


@pytest.fixture
def use_chip(monkeypatch):
    def switch(name):
        monkeypatch.setenv("NPUSIM_CHIP", name)
        machine.chip.cache_clear()
        replan()

    torch.npu.init()
    yield switch
    monkeypatch.undo()
    machine.chip.cache_clear()
    replan()


@pytest.fixture
def use_cann(monkeypatch):
    def switch(release):
        monkeypatch.setenv("NPUSIM_CANN", release)
        machine.cann.cache_clear()
        replan()

    yield switch
    monkeypatch.undo()
    machine.cann.cache_clear()
    replan()


@pytest.fixture
def on_950(use_chip):
    use_chip("Ascend950")


@pytest.fixture
def internal_formats():
    torch.npu.config.allow_internal_format = True


@pytest.fixture
def run_python():
    """Run code in a new interpreter, with extra environment variables, and return the finished process."""

    def run(code, *, check=True, **env):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=300)
        assert not check or done.returncode == 0, done.stderr
        return done

    return run


@pytest.fixture
def rules_off(monkeypatch):
    """For tests of what the device computes, whether or not the chip would take the call."""
    monkeypatch.setenv("NPUSIM_RULES", "off")
    replan()
    yield
    monkeypatch.undo()
    replan()
