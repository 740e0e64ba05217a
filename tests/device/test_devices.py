import json

import pytest
import torch

import torch_npu
from npusim.device import cann_settings
from npusim.target import chips, machine


@pytest.mark.parametrize(
    ("text", "name", "soc_version"),
    [
        ("Ascend910B3", "Ascend910B3", 223),
        ("910b", "Ascend910B3", 223),
        ("ASCEND910b4-1", "Ascend910B4-1", 225),
        ("910_93", "Ascend910_9382", 253),
        ("910a", "Ascend910A", 102),
        ("ascend310p", "Ascend310P3", 202),
        ("950PR_9599", "Ascend950PR_9599", 260),
    ],
)
def test_chip_names(use_chip, text, name, soc_version):
    use_chip(text)
    assert (torch.npu.get_device_name(), torch.npu.get_soc_version()) == (name, soc_version)
    assert torch.npu.is_bf16_supported() == torch.npu.is_jit_compile_false() == (soc_version >= 220)


def test_an_unknown_chip_suggests_the_nearest():
    with pytest.raises(ValueError, match="Did you mean Ascend310P3"):
        chips.find_chip("310P33")


def test_sizes():
    assert [machine.parse_size(text) for text in ("2GiB", " 1.5 mib", "2GB", "64")] == [2 << 30, 3 << 19, 2e9, 64]
    for text in ("", "lots", "-1GiB", "0", "2 GiBs"):
        with pytest.raises(ValueError, match="such as 2GiB"):
            machine.parse_size(text)


@pytest.mark.parametrize(
    ("listed", "visible"),
    [("", []), ("2,5", [2, 5]), ("5,2", []), ("1,1", []), ("6,7,8", [6, 7]), ("1,2;3", [1, 2]), ("x", [])],
)
def test_visible_devices(monkeypatch, listed, visible):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", listed)
    assert machine.visible_devices() == visible


def test_the_environment_describes_the_machine(run_python):
    code = """
        import json, os, torch, torch_npu
        found = [torch.npu.device_count(), torch.npu.is_initialized()]
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1,2"
        torch.ones(1).npu()
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0"
        found += [torch.npu.device_count(), torch.npu.is_initialized(), torch.npu.get_device_properties().total_memory]
        print(json.dumps(found))
    """
    assert json.loads(run_python(code, NPUSIM_DEVICES="3", NPUSIM_MEMORY="2GiB").stdout) == [3, False, 2, True, 2 << 30]


def test_no_devices(run_python):
    code = "import torch, torch_npu; print(torch.npu.is_available()); torch.ones(1).npu()"
    done = run_python(code, check=False, NPUSIM_DEVICES="0")
    assert done.stdout == "False\n" and "No NPU is visible" in done.stderr


def test_a_bad_setting_stops_the_import(run_python):
    assert "NPUSIM_CHIP: Unknown chip 'H100'" in run_python("import torch_npu", check=False, NPUSIM_CHIP="H100").stderr


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.ones(1).to("npu:99"),
        lambda: torch.empty(1, device="npu:8"),
        lambda: torch.npu.set_device(99),
        lambda: torch.npu.get_device_name(99),
        lambda: torch.npu.Stream(99),
        lambda: torch.Generator("npu:99"),
    ],
)
def test_a_device_that_does_not_exist(use):
    with pytest.raises((RuntimeError, AssertionError), match=r"(?i)invalid device id.* 8 devices are visible"):
        use()
    assert torch.npu.current_device() == 0


def test_the_current_device():
    with torch.npu.device("npu:2"):
        assert torch.ones(1).npu().device == torch.empty(1, device="npu").device == torch.device("npu:2")
        assert torch.accelerator.current_device_index() == 2
        with torch.npu.device_of(torch.ones(1).npu(5)):
            assert torch.npu.current_device() == 5
    assert torch.npu.current_device() == 0 and torch.accelerator.current_accelerator().type == "npu"


def test_properties_invent_nothing(use_chip):
    assert torch.npu.get_device_properties(0).cube_core_num == 20
    assert torch.npu.get_device_properties(0).uuid != torch.npu.get_device_properties(1).uuid
    use_chip("910B1")
    assert torch.npu.get_device_properties(0).cube_core_num is None
    with pytest.warns(UserWarning, match="no compute capability"):
        assert torch.npu.get_device_capability() is None


def test_options(use_chip):
    torch.npu.set_option({"jitCompile": "enable", "ALLOW_MATMUL_HF32": "enable"})
    assert not torch.npu.is_jit_compile_false() and torch.npu.matmul.allow_hf32
    with pytest.raises(RuntimeError, match="invalid npu option name: TURBO"):
        torch.npu.set_option({"TURBO": "on"})
    with pytest.raises(ValueError, match="ACL_PRECISION_MODE should be in"):
        torch.npu.set_option({"ACL_PRECISION_MODE": "exact"})
    with pytest.raises(TypeError, match="must be a bool"):
        torch.npu.conv.allow_hf32 = 1
    use_chip("950")
    with pytest.warns(UserWarning, match="stays disabled"):
        torch.npu.set_compile_mode(jit_compile=True)
    assert torch.npu.is_jit_compile_false()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "Failed to parse"),
        ("[]", "lacks 'defaultDevice'"),
        ('{"defaultDevice": {"default_device": 0}}', "requires"),
    ],
)
def test_the_init_config_is_checked(monkeypatch, tmp_path, content, message):
    monkeypatch.setenv("TORCH_ACL_INIT_CONFIG_PATH", str(path := tmp_path / "acl.json"))
    with pytest.raises(RuntimeError, match="is invalid"):
        cann_settings.check()
    path.write_text(content)
    with pytest.raises(RuntimeError, match=message):
        cann_settings.check()
    path.write_text('{"defaultDevice": {"default_device": "0"}}')
    cann_settings.check()


def test_core_limits(monkeypatch):
    monkeypatch.setattr(torch.npu._core_limits, "_devices", {})
    stream = torch.npu.Stream()
    torch.npu.set_device_limit(0, vector_num=30)
    torch.npu.set_stream_limit(stream, cube_num=4)
    assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 4, "vector_core_num": 30}
    torch.npu.reset_stream_limit(stream)
    assert torch.npu.get_stream_limit(stream) == {"cube_core_num": 20, "vector_core_num": 30}
    with pytest.raises(RuntimeError, match="from 0 to 20, but is 21"):
        torch.npu.set_stream_limit(stream, cube_num=21)
    with pytest.raises(RuntimeError, match="only once"):
        torch.npu.set_device_limit(0, 1)


def test_a_stopped_device_refuses_work_until_it_is_restarted():
    x = torch.ones(2, device="npu:4")
    torch.npu.stop_device(4)
    with pytest.raises(RuntimeError, match="FORCE STOP"):
        x + x
    torch.npu.restart_device(4)
    assert (x + x).tolist() == [2, 2]


def test_legacy_types():
    with pytest.warns(UserWarning, match="no longer recommended"):
        x = torch.npu.HalfTensor([1, 2])
    assert (x.dtype, x.is_npu, x.type(), x.tolist()) == (torch.float16, True, "torch.npu.HalfTensor", [1, 2])
    assert isinstance(x, torch.npu.HalfTensor) and not isinstance(x.cpu(), torch.npu.HalfTensor)
    assert isinstance(torch.ones(1).type(torch.npu.IntTensor), torch.npu.IntTensor)


def test_printing_shows_the_device():
    assert repr(torch.tensor([1.5, 2], device="npu:1")) == "tensor([1.5000, 2.0000], device='npu:1')"


def test_an_operator_that_is_not_simulated_is_absent():
    assert not hasattr(torch_npu, "npu_time_travel")
    with pytest.raises(AttributeError, match="does not simulate an operator of that name"):
        torch_npu.npu_time_travel()


def test_imports_have_no_side_effects(run_python):
    run_python("""
        import sys, npusim, numpy
        assert "torch" not in sys.modules
        import torch
        assert not hasattr(torch, "npu")
        names = set(vars(numpy))
        import torch_npu
        assert set(vars(numpy)) == names and not torch.npu.is_initialized()
        assert not {"torch._dynamo", "sympy", "rich"} & set(sys.modules), "a slow import"
    """)
