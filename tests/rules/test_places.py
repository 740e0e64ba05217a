import sys

import torch  # noqa: F401

from npusim.rules.places import Owner, locate, owner_of


def test_generated_code_is_blamed_on_its_caller():
    """vLLM runs each compiled model through such code."""
    exec("def forward():\n    return locate(sys._getframe())", names := {"locate": locate, "sys": sys})
    assert names["forward"]()[0] == (__file__, sys._getframe().f_lineno)
    names["__name__"] = "__main__"  # as under `python -c`
    assert names["forward"]()[0] == ("<string>", 2)


def test_the_command_that_spawns_a_worker_is_not_the_user_s(monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "-c", "spawn_main()", "--multiprocessing-fork"])
    assert owner_of.__wrapped__("<string>") is Owner.PLUMBING
