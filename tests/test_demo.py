import runpy
import sys
from pathlib import Path


def test_the_demo_tracks_its_twin_and_learns_the_text(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["llama.py"])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "llama.py"), run_name="__main__")
    assert "Generated: 'A mock says yes to everything." in capsys.readouterr().out
