import torch

import torch_npu
from npusim.device.dry_runs import DryRun


def test_a_call_without_values_prints_and_saves_nothing(tmp_path, capsys):
    x = torch.ones(2).npu()

    def look():
        torch_npu.print_npugraph_tensor(x)
        torch_npu.save_npugraph_tensor(x, save_path=str(tmp_path / "x.pt"), overwrite=True)
        return bool(capsys.readouterr().out), [path.name for path in tmp_path.iterdir()]

    with DryRun():
        assert look() == (False, [])
    assert look() == (True, ["x_device_0.pt"])
