import importlib
import sys

from npusim.integration import imports


def test_an_action_asked_for_during_the_import_waits_for_its_end(tmp_path, monkeypatch):
    """So it is when Dynamo imports a provided Triton, which starts the device."""
    asks = f"import {imports.__name__} as hooks\nhooks.when_imported(__name__, lambda me: me.steps.append('action'))\n"
    (tmp_path / "half_loaded.py").write_text(f"steps = []\n{asks}steps.append('end')\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("half_loaded").steps == ["end", "action"]
    del sys.modules["half_loaded"]
