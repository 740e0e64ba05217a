"""torch_npu.profiler and mstx."""

import csv
import json

import pytest
import torch

import torch_npu
from torch_npu import profiler
from torch_npu.npu import mstx


def work():
    x = torch.ones(2, 8, device="npu")
    return torch_npu.npu_rms_norm(x, x[0])[0] @ x.t()


def spans(path):
    return [event for event in json.loads(path.read_text()) if event["ph"] == "X"]


def traced(tmp_path, body, **options):
    with profiler.profile(**options) as session:
        body()
    session.export_chrome_trace(str(tmp_path / "trace.json"))
    return spans(tmp_path / "trace.json")


@pytest.mark.parametrize("skip_first_wait", [0, 1])
def test_the_schedule_is_torchs(skip_first_wait):
    settings = {"wait": 2, "warmup": 1, "active": 3, "repeat": 2, "skip_first": 4, "skip_first_wait": skip_first_wait}
    ours, theirs = profiler.schedule(**settings), torch.profiler.schedule(**settings)
    assert [ours(step).name for step in range(24)] == [theirs(step).name for step in range(24)]


def test_each_cycle_gets_a_folder_in_upstreams_layout(tmp_path):
    with profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=1, warmup=1, active=2, repeat=2),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path), worker_name="worker"),
        record_shapes=True,
        experimental_config=profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1),
    ) as session:
        session.add_metadata("model", "tiny")
        for _ in range(10):
            work()
            session.step()
    first, second = sorted(tmp_path.glob("worker_*_ascend_pt"))
    for folder, steps in ((first, (2, 3)), (second, (6, 7))):
        names = [event["name"] for event in spans(folder / "ASCEND_PROFILER_OUTPUT" / "trace_view.json")]
        assert [name for name in names if "Step" in name] == [f"ProfilerStep#{step}" for step in steps]
        assert names.count("npu::npu_rms_norm") == names.count("aten::mm") == 2
        assert "aten::rsqrt" not in names and "aten::rsqrt_" not in names
    with (first / "ASCEND_PROFILER_OUTPUT" / "operator_details.csv").open() as file:
        row = next(row for row in csv.DictReader(file) if row["Name"] == "aten::matmul")
    assert row["Input Shapes"] == "2,8;8,2"
    assert 0 <= float(row["Host Self Duration(us)"]) < float(row["Host Total Duration(us)"])
    info = json.loads((first / "profiler_info.json").read_text())
    assert info["config"]["experimental_config"]["_profiler_level"] == "Level1"
    assert "host" in info["simulated_by"]
    assert json.loads((first / "profiler_metadata.json").read_text())["model"] == "tiny"


def test_analysis_can_wait(tmp_path):
    with profiler.profile(on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path), analyse_flag=False)):
        work()
    assert not list(tmp_path.rglob("trace_view.json"))
    profiler.profiler.analyse(str(tmp_path))
    assert spans(*tmp_path.rglob("trace_view.json"))
    with pytest.warns(UserWarning, match="no recording"):
        profiler.profiler.analyse(str(tmp_path / "missing"))


def test_names_stay_text(tmp_path):
    name = '=SUM("a",\\b)'
    config, handler = profiler._ExperimentalConfig(mstx=True), profiler.tensorboard_trace_handler(str(tmp_path))
    with profiler.profile(on_trace_ready=handler, experimental_config=config):
        with torch.profiler.record_function(name):
            mstx.mark(name)
        torch.ones(2).sum()
    assert [event["name"] for event in spans(*tmp_path.rglob("trace_view.json"))].count(name) == 2
    with next(tmp_path.rglob("operator_details.csv")).open() as file:
        assert f"'{name}" in [row["Name"] for row in csv.DictReader(file)]


def marked():
    outer = mstx.range_start("outer", torch.npu.current_stream())
    with mstx.annotate("inner", domain="loader"):
        work()
    mstx.range_end(outer)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, set()),
        ({"mstx": True}, {"outer", "inner"}),
        ({"msprof_tx": True, "mstx_domain_include": ["loader"]}, {"inner"}),
        ({"mstx": True, "mstx_domain_exclude": ["loader"]}, {"outer"}),
    ],
)
def test_ranges_are_kept_by_domain(tmp_path, settings, expected):
    events = traced(tmp_path, marked, experimental_config=profiler._ExperimentalConfig(**settings))
    ranges = [event for event in events if event["cat"].startswith("mstx")]
    assert {event["name"] for event in ranges} == expected
    product = next(event for event in events if event["name"] == "aten::mm")
    assert all(abs(event["ts"] - product["ts"]) < event["dur"] + 1e6 for event in ranges)  # on one clock, to a second


def test_pushed_ranges_nest_in_each_domain():
    assert [mstx.range_push("a"), mstx.range_push("b"), mstx.range_push("c", domain="other")] == [0, 1, 0]
    assert [mstx.range_pop(), mstx.range_pop(), mstx.range_pop(), mstx.range_pop("other")] == [1, 0, -1, 0]
    assert mstx.mstx_range("decorated")(max)(1, 2) == 2


def test_bad_settings_warn_and_stop_nothing(tmp_path):
    with pytest.warns(UserWarning, match="Invalid message"):
        assert mstx.range_start("") == 0
    with pytest.warns(UserWarning, match="active"):
        assert profiler.schedule(wait=0, active=0).active == 1
    with pytest.warns(UserWarning, match="profiler_level"):
        profiler._ExperimentalConfig(profiler_level=7)
    with pytest.warns(UserWarning, match="not finished"):
        profiler.profile().export_chrome_trace(str(tmp_path / "trace.json"))


def test_stacks_name_the_caller(tmp_path):
    with profiler.profile(with_stack=True) as session:
        work()
    session.export_stacks(str(tmp_path / "stacks.log"))
    assert "work" in (tmp_path / "stacks.log").read_text()


def test_torchs_own_profilers_see_the_operators(capfd):
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.PrivateUse1]
    for session in (torch.profiler.profile(activities=activities), torch.autograd.profiler.profile(use_device="npu")):
        with session:
            work()
        assert "npu::npu_rms_norm" in {event.key for event in session.key_averages()}
    assert "Exception" not in capfd.readouterr().err


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setattr(profiler.dynamic_profile, "_job", profiler.dynamic_profile._Job())
    return profiler.dynamic_profile


def steps_in(folder):
    return [event["name"] for event in spans(*folder.rglob("trace_view.json")) if "Step" in event["name"]]


def test_an_edit_profiles_a_running_job(job, tmp_path):
    job.init(str(tmp_path))
    job.set_state({"cur_step": 10})
    job.step()
    file = tmp_path / "profiler_config.json"
    request = json.loads(file.read_text()) | {"start_step": 14, "active": 2, "analyse": True, "prof_dir": str(tmp_path)}
    for text, complaint in (("{", "not a valid request"), ('{"start_step": 3}', "start_step is 3")):
        file.write_text(text)
        with pytest.warns(UserWarning, match=complaint):
            job.step()
    file.write_text(json.dumps(request))
    for _ in range(6):
        job.step()
    assert steps_in(tmp_path) == ["ProfilerStep#14", "ProfilerStep#15"]


def test_start_profiles_at_once(job, tmp_path):
    request = {"analyse": True, "prof_dir": str(tmp_path), "experimental_config": {"aic_metrics": "Memory"}}
    (tmp_path / "now.json").write_text(json.dumps(request))
    job.start(str(tmp_path / "now.json"))
    job.step()
    assert steps_in(tmp_path) == ["ProfilerStep#0"]
