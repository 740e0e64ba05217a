"""What Triton's front end rejects although Python could run it, each beside a near twin that it takes."""

import runpy
import textwrap

import pytest
import torch
import triton

HEAD = """\
import triton, triton.language as tl
PLAIN, CONSTANT = 4, tl.constexpr(4)

@triton.jit
def kernel(p, n, SIZE: tl.constexpr):
"""

CASES = {
    "a size that is no constant": ("of type tl.constexpr", "tl.arange(0, n)", "tl.arange(0, SIZE)"),
    "an assigned literal": ("of type tl.constexpr", "m = 4; tl.arange(0, m)", "m: tl.constexpr = 4; tl.arange(0, m)"),
    "a plain global": ("Cannot access global variable PLAIN", "n + PLAIN", "n + CONSTANT"),
    "break": ("Break", "for i in range(n):\n  break", "for i in range(n):\n  pass"),
    "return in a loop": ("inside `while` or `for`", "for i in range(n):\n  return", "if n > 0:\n  return"),
    "a chained comparison": ("multiple comparison", "0 < n < 4", "0 < n and n < 4"),
    "a type that a loop changes": (
        "Loop-carried variable x",
        "x = 0\nfor i in range(n):\n  x += 0.5",
        "x = 0.0\nfor i in range(n):\n  x += 0.5",
    ),
    "branches of two types": (
        "Mismatched type for x",
        "if n < 0:\n  x = 1\nelse:\n  x = 1.0",
        "if SIZE < 0:\n  x = 1\nelse:\n  x = 1.0",
    ),
    "a name from one branch": ("x is not defined", "if n > 0:\n  x = 1\nx + 1", "if SIZE > 0:\n  x = 1\nx + 1"),
    "a branch that is never taken": (
        "unexpected type",
        "if n < 0:\n  tl.load(p) // 2",
        "if SIZE < 0:\n  tl.load(p) // 2",
    ),
    "a block as a condition": ("ambiguous", "if tl.arange(0, 2) > 0:\n  pass", "if n > 0:\n  pass"),
    "indexing": ("unsupported tensor index", "tl.arange(0, 2)[0]", "tl.arange(0, 2)[:, None]"),
    "assigning an element": ("only names", "x = tl.arange(0, 2)\nx[0] = 1", "x = tl.arange(0, 2)\nx = x + 1"),
    "shapes": ("broadcast", "tl.arange(0, 2) + tl.arange(0, 3)", "tl.arange(0, 2)[:, None] + tl.arange(0, 3)"),
    "a float offset": ("invalid operands", "p + 1.0", "p + 1"),
    "other without a mask": ("needs a `mask`", "tl.load(p, other=0)", "tl.load(p, n > 0, other=0)"),
    "mixed dot": (
        "same dtype",
        "x = tl.zeros((2, 2), tl.float16); tl.dot(x, x.to(tl.float32))",
        "x = tl.zeros((2, 2), tl.float16); tl.dot(x, x)",
    ),
    "tf32": (
        "allow_tf32",
        "x = tl.zeros((2, 2), tl.float32); tl.dot(x, x, allow_tf32=True)",
        "x = tl.zeros((2, 2), tl.float32); tl.dot(x, x, allow_tf32=False)",
    ),
    "static_assert": ("too small", "tl.static_assert(SIZE > 4, 'too small')", "tl.static_assert(SIZE > 3)"),
    "a huge block": (
        "maximum tensor numel",
        "x = tl.arange(0, 2048); x[:, None] + x",
        "x = tl.arange(0, 512); x[:, None] + x",
    ),
}


@pytest.fixture
def launch(tmp_path):
    def run(body, **options):
        (path := tmp_path / f"kernel{len(list(tmp_path.iterdir()))}.py").write_text(
            HEAD + textwrap.indent(body, "    ")
        )
        runpy.run_path(str(path))["kernel"][(1,)](p := torch.ones(4, device="npu"), 3, 4, **options)
        return p

    return run


@pytest.mark.parametrize(("phrase", "rejected", "taken"), CASES.values(), ids=CASES)
def test_it_rejects(launch, phrase, rejected, taken):
    with pytest.raises(triton.CompilationError, match=rf"(?s)kernel0.py:\d+, in kernel.*{phrase}"):
        launch(rejected)
    launch(taken)


def test_an_error_shows_the_line(launch):
    with pytest.raises(triton.compiler.errors.CompilationError, match=r"kernel0.py:7, in kernel\n    tl.nothing\(\)"):
        launch("pass\ntl.nothing()")


def test_what_is_not_simulated_says_so(launch):
    with pytest.raises(NotImplementedError, match=r"does not simulate inline assembly.\n.*kernel0.py:6"):
        launch("tl.inline_asm_elementwise('nop', '', [], tl.int32, True, 1)")


def test_printing_and_breakpoints(launch, capsys, monkeypatch):
    seen = []
    monkeypatch.setattr("sys.breakpointhook", lambda: seen.append(__import__("sys")._getframe(1)))
    launch("tl.static_print(SIZE)\nprint('n is', n, p + 2)\ntl.device_print('x', tl.arange(0, 2))\nbreakpoint()")
    assert capsys.readouterr().out == "4\nn is 3 p + 2\npid (0, 0, 0) x [0 1]\n"
    assert [(frame.f_code.co_name, frame.f_lineno, str(frame.f_locals["n"])) for frame in seen] == [("kernel", 9, "3")]


def test_assertions_are_checked_only_when_debugging(launch):
    launch("assert n > 5, 'too few'")
    with pytest.raises(RuntimeError, match=r"program \(0, 0, 0\): too few") as caught:
        launch("assert n > 5, 'too few'", debug=True)
    assert [entry.lineno + 1 for entry in caught.traceback if entry.name == "kernel"] == [6]


def test_launch_options(launch):
    launch("pass", num_warps=4, multibuffer=True)
    with pytest.raises(KeyError, match="multibufer"):
        launch("pass", multibufer=True)
