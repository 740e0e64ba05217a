"""Tensors on their way to and from files, other libraries and other processes."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader

import torch_npu
from torch_npu import get_npu_format

# Written by npusim 0.1.0 from `checkpoint()`. Every later release must open it, so never write it again.
STORED = Path(__file__).parents[1] / "fixtures" / "checkpoint-0.1.0.pt"
VALUES = torch.arange(15.0).view(3, 5)


def checkpoint():
    plain = VALUES.to("npu:1")
    torch.npu.manual_seed(5)
    return {
        "plain": plain,
        "view": plain[1],
        "tiled": torch_npu.npu_format_cast(VALUES.half().npu(), 29),
        "parameter": torch.nn.Parameter(VALUES.bfloat16().npu()),
        "generator": torch.npu.get_rng_state(),
    }


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return io.BytesIO(buffer.getvalue())


@pytest.mark.parametrize("source", [lambda: STORED, lambda: saved(checkpoint())], ids=["stored", "fresh"])
def test_a_checkpoint_opens_whole(internal_formats, source):
    loaded, expected = torch.load(source(), weights_only=True), checkpoint()
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    assert get_npu_format(loaded["tiled"]) == 29 and loaded["parameter"].requires_grad
    assert loaded["view"].data_ptr() == loaded["plain"][1].data_ptr()


def test_map_location(internal_formats):
    assert {t.device.index for t in torch.load(STORED, map_location="npu:3").values()} == {3}
    assert torch.load(STORED, map_location={"npu:1": "npu:2"})["plain"].device.index == 2
    assert torch.load(STORED, map_location="cpu")["tiled"].untyped_storage().nbytes() == 30


def test_a_checkpoint_loads_without_this_project(internal_formats, tmp_path, run_python):
    torch.save(checkpoint(), tmp_path / "new.pt")
    done = run_python(f"""
        import sys
        sys.modules["torch_npu"] = None
        import torch
        sys.modules["npusim"] = None
        loaded = torch.load({str(tmp_path / "new.pt")!r}, map_location="cpu")
        print([loaded[name].sum().item() for name in ("plain", "view", "tiled", "parameter")])
    """)
    assert done.stdout == "[105.0, 35.0, 105.0, 105.0]\n"


def test_the_metadata_has_upstreams_keys(internal_formats):
    content = saved(checkpoint()["tiled"]).getvalue()
    for key in (b"base_sizes_/3/5/", b"base_strides_/5/1/", b"origin_format_/ND", b"npu_format_/FRACTAL_NZ"):
        assert key in content


@pytest.mark.parametrize(
    "round_trip",
    [
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: safetensors.torch.load(safetensors.torch.save({"x": x}))["x"].to(x.device),
    ],
)
def test_copies_are_equal_and_apart(internal_formats, round_trip):
    for name in ("plain", "tiled"):
        x = checkpoint()[name]
        twin = round_trip(x)
        x.zero_()
        assert twin.device == x.device and twin.tolist() == VALUES.tolist()


def test_safetensors_loads_straight_to_the_device(tmp_path):
    safetensors.torch.save_file({"x": VALUES.npu()}, tmp_path / "x.safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "x.safetensors", device="npu:2")["x"]
    torch.testing.assert_close(loaded, VALUES.to("npu:2"))


def test_save_async(tmp_path):
    torch_npu.utils.save_async({"x": VALUES.npu()}, tmp_path / "x.pt")
    torch.testing.assert_close(torch.load(tmp_path / "x.pt"), {"x": VALUES.npu()})


def test_dlpack_shares_memory():
    x = VALUES.to("npu:1").t()
    shared = torch.from_dlpack(x)
    shared += 1
    assert (shared.device, shared.stride()) == (x.device, x.stride()) and torch.equal(x.cpu(), VALUES.t() + 1)


def test_numpy_needs_a_cpu_tensor():
    with pytest.raises(TypeError, match=r"Use Tensor.cpu\(\)"):
        VALUES.npu().numpy()


def test_a_loader_with_workers_pins_its_batches():
    torch.npu.init()
    batches = list(DataLoader(range(6), batch_size=3, num_workers=2, pin_memory=True))
    assert [batch.is_pinned() and batch.npu().sum().item() for batch in batches] == [3, 12]


def test_a_tensor_sent_to_another_process_is_shared(tmp_path, run_python):
    (tmp_path / "send.py").write_text("""
import torch, torch_npu

def double(rank, tensor):
    tensor *= 2

if __name__ == "__main__":
    x = torch.ones(4, device="npu:1")
    torch.multiprocessing.spawn(double, (x[1:],))
    print(x.tolist())
""")
    done = run_python(f"import runpy; runpy.run_path({str(tmp_path / 'send.py')!r}, run_name='__main__')")
    assert done.stdout == "[1.0, 2.0, 2.0, 2.0]\n"


def test_a_child_may_use_the_device_only_if_forked_before_its_first_use(run_python):
    done = run_python("""
        import multiprocessing, torch, torch_npu

        def use():
            print(torch.ones(2, device="npu").sum().item(), flush=True)

        for _ in range(2):
            child = multiprocessing.get_context("fork").Process(target=use)
            child.start(), child.join()
            use()
    """)
    assert done.stdout.split() == ["2.0"] * 3 and "Cannot re-initialize NPU in forked subprocess" in done.stderr


def test_views_of_a_tiled_tensor_load_as_views(internal_formats):
    tiled = torch_npu.npu_format_cast(torch.randn(20, 20, device="npu"), 29)
    whole, *rows = torch.load(saved([tiled, *tiled.unbind()]))
    assert {row.untyped_storage() for row in rows} == {whole.untyped_storage()}
    assert (get_npu_format(rows[3]), whole.untyped_storage().nbytes()) == (29, tiled.untyped_storage().nbytes())
    assert torch.equal(whole, tiled) and torch.equal(rows[3].cpu(), tiled.cpu()[3])


def test_a_tiled_tensor_keeps_its_values_in_the_legacy_file_format(internal_formats):
    torch.save(checkpoint()["tiled"], buffer := io.BytesIO(), _use_new_zipfile_serialization=False)
    assert torch.load(io.BytesIO(buffer.getvalue())).tolist() == VALUES.tolist()


def sent(tensor):
    return ForkingPickler.loads(ForkingPickler.dumps(tensor))


def test_a_tensor_that_was_sent_can_grow():
    x = torch.ones(4, device="npu")
    received = sent(x)
    torch.arange(4096.0, out=x.resize_(0))
    assert torch.equal(x.cpu(), torch.arange(4096.0)) and received.tolist() == [1] * 4


def _pointed_at(x):
    alias = torch.empty(4, device="npu")
    torch_npu.npu_change_data_ptr(alias, x, 0)
    return alias


def _over_a_slice(x):
    return x.new_empty(0).set_(x.untyped_storage()[:16])


@pytest.mark.parametrize("alias_of", [torch.from_dlpack, _pointed_at, _over_a_slice, torch.Tensor.detach])
def test_aliases_follow_a_tensor_that_is_sent(alias_of):
    x = torch.zeros(1 << 20, device="npu")
    alias = alias_of(x)[:4]
    received = sent(x)
    received += 1
    alias += 1
    assert alias.tolist() == x[:4].tolist() == received[:4].tolist() == [2] * 4


def test_sending_borrowed_memory_says_that_it_is_untied():
    alias = _pointed_at(torch.ones(4, device="npu"))
    with pytest.warns(UserWarning, match="no longer shares it"):
        received = sent(alias)
    alias += 1
    assert received.tolist() == [2] * 4


def test_an_alias_outlives_the_resizing_of_its_owner():
    x = torch.ones(1 << 20, device="npu")
    alias = _pointed_at(x)
    with pytest.raises(RuntimeError, match="not resizable"):
        torch.arange(2.0**21, out=x.resize_(0))
    x.untyped_storage().resize_(0)
    assert alias.tolist() == [1] * 4


def test_a_child_can_be_forked_while_a_thread_pins_memory(run_python):
    run_python("""
        import os, signal, threading, torch, torch_npu

        def pin():
            while True:
                host.pin_memory()

        torch.set_num_threads(1)
        host, held = torch.ones(1), [torch.ones(1).pin_memory() for _ in range(1000)]
        threading.Thread(target=pin, daemon=True).start()
        for _ in range(100):
            if not (child := os.fork()):
                signal.alarm(60)
                held.clear()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        os._exit(0)
    """)
