import importlib.util
import json
import struct
from pathlib import Path

import pytest
import torch

from npusim.tools import cli
from npusim.tools.size.report import ranks_text

GIB = 1 << 30
PROGRAMS = Path(__file__).with_name("programs")


def write_hollow_checkpoints(folder):
    """Of 4 GiB each, which take no room on the disk."""
    with torch.serialization.skip_data():
        torch.save({"weight": torch.empty(1 << 15, 1 << 15)}, folder / "large.pt")
    header = json.dumps({"weight": {"dtype": "BF16", "shape": [1 << 16, 1 << 15], "data_offsets": [0, 4 * GIB]}})
    with open(folder / "large.safetensors", "wb") as file:
        file.write(struct.pack("<Q", 256) + header.ljust(256).encode())
        file.truncate(8 + 256 + 4 * GIB)


def test_a_job_far_larger_than_the_host(run_size, tmp_path):
    write_hollow_checkpoints(tmp_path)
    (tmp_path / "kept.pt").write_text("real weights")
    done = run_size([str(PROGRAMS / "large.py")], "--steps", "2", folder=tmp_path)
    assert done.status == 1, done.errors
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen.pop("host") < GIB
    assert seen == {
        "small": [0, 2, 4, 6],
        "sum": 1,
        "well": [True, False, True, True],
        "overwritten": 3 * 4096,
        "masked": [1 << 15, 1 << 15],
        "on the host": [1 << 18, 1 << 18],
        "range": True,
        "shape": True,
        "balanced": [256] * 64,
        "routed": [256] * 64,
        "loaded": [[1 << 15, 1 << 15], [1 << 16, 1 << 15], 3],
        "steps": 2,
    }
    assert (tmp_path / "kept.pt").read_text() == "real weights"

    too_many, too_large = done.findings
    assert too_many["source"].endswith("too many experts") and too_large["rule"] == "out-of-memory"
    (card,) = done.run["cards"]
    peak = card["at_peak"]
    assert card["fits"] is False and card["spare"] == card["capacity"] - card["peak_reserved"] < 0
    assert (peak["allocated"], peak["step"], peak["phase"]) == (card["peak_allocated"], 2, "backward")
    assert sum(peak["kinds"].values()) == peak["reserved"]
    # Four weights of 4 GiB, two moments of each, and so far two gradients. The third layer is in backward: it takes
    # and gives a gradient of 8 GiB, and two such results of the layers before it are still saved.
    expected = {"parameters": 16, "optimiser state": 32, "gradients": 8, "activations": 16, "temporaries": 16}
    assert {kind: round(peak["kinds"][kind] / GIB) for kind in expected} == expected
    assert peak["lines"][0]["site"]["source"] == "optimiser.step()"

    reads = [read["site"]["source"].partition(" =")[0] for read in done.run["reads"]]
    assert reads == [f'seen["{name}"]' for name in ("sum", "well", "balanced", "routed")]
    assert any("spread evenly" in text for text in done.run["assumptions"])
    for form in (done.text, done.page):
        assert "does not fit, by" in form and "optimiser state" in form and "Not counted" in form
    assert "# <b>" not in done.page and "# &lt;b&gt;" in done.page


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("x.nonzero()", "depends on a tensor that has no values"),
        pytest.param("while x.sum() > 0.5: pass", "may be waiting for the real value", marks=pytest.mark.slow),
        pytest.param("x.expand(8, -1, -1).tolist()", "would fill the host's memory", marks=pytest.mark.slow),
    ],
)
def test_a_program_that_needs_a_value_is_stopped_at_its_line(run_size, line, phrase):
    done = run_size(
        f"import torch\nx = torch.rand(2048, 2048).npu()\ntry:\n    {line}\nexcept BaseException:\n    pass"
    )
    stop = done.run["stop"]
    assert done.status == 2 and stop["site"]["source"] == line and done.run["cards"][0]["fits"] is None
    assert phrase in stop["message"] and "--keep" in done.text and "program.py:4" in done.text


@pytest.mark.slow
def test_keep_gives_a_program_its_values_and_a_failure_points_to_it(run_size):
    program = "import torch\nassert torch.ones(2048, 2048).npu().sum() == 1 << 22"
    done = run_size(program)
    assert done.status == 2 and "Raise --keep" in done.text and "last read at program.py:2" in done.text
    done = run_size(program, "--keep", "8M")
    assert done.status == 0 and not done.run["reads"]


@pytest.mark.slow
def test_a_program_that_fills_the_host_is_stopped(run_size):
    program = "import time\nkept = []\nfor _ in range(100):\n    kept.append(b'x' * (8 << 20)), time.sleep(0.1)"
    done = run_size(program, "--host-memory", "100MiB")
    assert done.status == 2 and "--host-memory" in done.run["stop"]["message"]


STAND_INS = """
    import os, torch, torch.distributed as dist

    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    assert (ranks, os.environ["LOCAL_WORLD_SIZE"]) == (1024, "8")

    count, names = torch.tensor([2]).npu(), [None] * ranks
    dist.all_reduce(count)
    dist.all_gather_object(names, "same", group=dist.new_group(backend="gloo"))
    assert count.item() == 2048 and names == ["same"] * ranks
    dist.all_gather_into_tensor(torch.empty(ranks << 22, device="npu"), torch.ones(1 << 22, device="npu"))
    dist.barrier()
"""
PIPELINE = """
    stage, length = rank // 512, torch.tensor([5 << 30 if rank == 0 else 0]).npu()
    dist.recv(length, rank - 512) if stage else dist.send(length, rank + 512)
    hidden = torch.empty(length.item() * (1 + stage), device="npu")
    dist.recv(hidden[: 1 << 30], rank - 512) if stage else dist.send(hidden[: 1 << 30].zero_(), rank + 512)
"""


@pytest.mark.slow
def test_the_example_does_not_fit_on_one_card(run_size):
    done = run_size([str(Path(__file__).parents[3] / "examples" / "train_large.py")], "--steps", "2")
    (card,) = done.run["cards"]
    assert (done.status, card["fits"]) == (1, False)
    assert card["at_peak"]["kinds"]["parameters"] == pytest.approx(8.19e9 * 2, rel=0.01)  # Qwen3-8B in bfloat16


def test_one_process_plays_a_thousand_ranks(run_size):
    done = run_size(STAND_INS, "--ranks", "1024")
    assert done.status == 0, done.errors
    (card,) = done.run["cards"]
    assert done.run["played"] == card["ranks"] == [0] and card["fits"] is True
    assert card["at_peak"]["kinds"]["communication buffers"] >= 16 * GIB
    assert card["beside"]["HCCL's buffers"] == 200 << 20


@pytest.mark.slow
def test_the_other_stages_of_a_pipeline_are_found_and_played(run_size):
    done = run_size(STAND_INS + PIPELINE, "--ranks", "1024")
    assert done.status == 0, done.errors
    assert [(card["ranks"], card["peak_allocated"] // GIB) for card in done.run["cards"]] == [([0], 20), ([512], 40)]


@pytest.mark.slow
def test_a_ring_of_too_many_ranks_is_refused(run_size):
    done = run_size(STAND_INS + "    dist.send(count, rank + 1)", "--ranks", "1024")
    assert done.status == 2 and "--play" in done.run["stop"]["message"]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("accelerate"), reason="needs transformers and accelerate")
def test_a_trainer_runs_from_a_config_alone(run_size, tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 4096, "torch_dtype": "bfloat16"}
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    (tmp_path / "out" / "checkpoint-0").mkdir(parents=True)
    program = """
        import torch
        from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

        model = AutoModelForCausalLM.from_pretrained("model", dtype="auto")
        data = [dict.fromkeys(("input_ids", "labels"), torch.arange(1024))] * 64
        options = TrainingArguments("out", gradient_accumulation_steps=2, save_steps=1, save_total_limit=1)
        Trainer(model, options, train_dataset=data).train()
    """
    done = run_size(program, "--steps", "2", folder=tmp_path)
    assert done.status == 0 and done.run["steps"] == 2, done.errors
    peak = done.run["cards"][0]["at_peak"]
    weights = 2 * (2 * 32000 * 4096 + 2 * 4096 * (4 * 4096 + 3 * 11008))
    assert peak["kinds"]["parameters"] == pytest.approx(weights, rel=0.01)
    assert peak["kinds"]["optimiser state"] == pytest.approx(2 * weights, rel=0.01)
    assert "transformers" in peak["via"]["file"] and "model.layers.*.mlp.up_proj" in peak["modules"]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["checkpoint-0"]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--ranks 16385", "at most 16384 ranks"),
        ("--ranks 0", "not a count"),
        ("--steps 1.5", "not a count"),
        ("--nproc 17 --devices 32", "at most 16 ranks can have a process"),
        (f"--ranks 64 --play {','.join(map(str, range(17)))}", "at most 16 ranks can have a process"),
        ("--ranks 4 --play 4", "has no rank 4"),
        ("--ranks 4 --play 0-3", "not a list of ranks"),
        ("--play 0", "give --ranks too"),
        ("--ranks 2 --nproc 2", "not both"),
        ("--ranks 2 --devices 0", "no cards"),
    ],
)
def test_a_job_past_the_limits_is_refused_at_once(options, phrase, capsys):
    with pytest.raises(SystemExit) as stopped:
        cli.main(["size", *options.split(), __file__])
    assert stopped.value.code == 2 and phrase in capsys.readouterr().err


def test_ranks_are_listed_in_runs():
    assert [ranks_text(ranks) for ranks in ([3], [0, 1, 2, 8, 10, 11])] == ["rank 3", "ranks 0-2, 8, 10-11"]
