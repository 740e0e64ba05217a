"""What the report says of a CUDA program."""

import ast

import pytest

from npusim.tools.check import porting

FILES = {
    "train.py": """\
        import torch
        import helpers
        torch.backends.cuda.matmul.allow_tf32 = True
        where = "cuda" if torch.cuda.is_available() else "cpu"
        x = torch.ones(4, device=where) + torch.ones(4).cuda()
        double = torch.compile(lambda x: x + torch.ones(4, device="cuda"), fullgraph=True)
        print(helpers.is_fast(double(x)), "<i>")
    """,
    "helpers.py": """\
        def is_fast(x):
            return x.device.type == "cuda"
    """,
}


def test_the_report_says_what_to_add_what_was_redirected_and_what_changed(run_check):
    done = run_check(FILES, "--from-cuda", "--fail-on", "warning")
    notes = done.report["runs"][0]["porting"]
    assert [
        (note["kind"], note["site"]["line"], note["message"].split()[0]) for note in notes if note["site"]["line"] != 6
    ] == [
        ("changed", 2, "A"),
        ("add", 1, "On"),
        ("changed", 3, "torch.backends.cuda.matmul.allow_tf32"),
        ("redirected", 4, "torch.cuda.is_available"),
        ("redirected", 5, '"cuda"'),
        ("redirected", 5, ".cuda"),
        ("changed", 7, "torch.compile"),
    ]
    assert (done.status, done.findings) == (0, [])
    for text in (done.text, done.page):
        assert "from torch_npu.contrib import transfer_to_npu" in text and "helpers.py:2" in text
    assert "<i>" in done.text and "<i>" not in done.page


@pytest.mark.parametrize(
    ("line", "kinds"),
    [
        ("'cuda' in str(x.device)", ["changed"]),
        ("str(p.grad.device).startswith('cuda')", ["changed"]),
        ("x.device == torch.device('cuda:0')", ["changed"]),
        ("x.device.type in ('cuda', 'npu')", []),
        ("args.device == 'cuda'", []),
        ("torch.device('cuda').type == 'cuda'", []),
        ("x.is_cuda", ["redirected"]),
        ("model.cuda().half()", ["redirected"]),
        ("torch.cuda.amp.GradScaler()", ["redirected"]),
        ("torch.cuda.CUDAGraph()", ["redirected"]),
        ("torch.cuda.nvtx.range_push('a')", ["changed"]),
        ("torch.backends.cuda.is_built()", []),
    ],
)
def test_what_a_line_names(line, kinds):
    assert [kind for _, (kind, _, _) in porting.read(ast.parse(line))] == kinds
