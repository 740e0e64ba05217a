import subprocess
import sys
from html import escape

import pytest

from npusim.integration.catalogue import every_rule
from npusim.tools.check import page
from npusim.tools.check.report import Finding, Report, Site
from npusim.tools.cli import main
from npusim.tools.explain import article, matching, messages

# In the forms that public reports from real cards have.
ERRORS = {
    "repeat_interleave.dtype": "call aclnnRepeatInterleaveIntWithDim failed, detail:EZ1001: [PID: 1] self not "
    "implemented for DT_DOUBLE, should be in dtype support list [DT_UINT8,DT_FLOAT,].",
    "bfloat16-cast": "call aclnnCast failed, detail:EZ1001: The param dtype not implemented for DT_BFLOAT16, should be "
    "in dtype support list [DT_FLOAT16,DT_FLOAT,].",
    "npu_swiglu.dtype": "npu_swiglu:build/x.ts:211 NPU function error: call aclnnSwiGlu failed, error code is 161002 "
    "(Worker pid=4) [ERROR] 2026-02-09-17:11:34 (PID:4, Device:1, RankID:-1) ERR00100 PTA call acl api failed. "
    "AclNN_Parameter_Error(EZ1001): Tensor x not implemented for DT_INT8, should be in",
    "npu_chunk_gated_delta_rule.dtype": "call aclnnChunkGatedDeltaRule failed, error code is 161002\n"
    "Tensor params.query not implemented for DT_FLOAT16",
    "npu_fusion_attention.mask_shape": "call aclnnFlashAttentionScore failed, error code is 561103\n"
    "EZ9999: Inner Error!\nget unsupported atten_mask shape, the shape is [16, 1, 1, 1500].\nTiling failed",
    "rank-limit": "call aclnnInplaceCopy failed, error code is 161002\n"
    "The self tensor cannot be larger than 8 dimensions.",
    "hccl.reduce_64_bit": "HCCL allreduce: Unsupported data type at::kDouble\nERR02007 DIST feature not supported",
    "channels-last": "RuntimeError: Only c10::MemoryFormat::Contiguous is supported for creating a npu tensor",
    "float64-cast": "UserWarning: Device do not support double dtype now, dtype cast repalce with float.",
    "out-of-memory": "RuntimeError: NPU out of memory. Tried to allocate 2.00 GiB (NPU 0; 60.97 GiB total capacity;",
}


@pytest.fixture
def explain(capsys):
    def run(*words, status=0):
        assert main(["explain", *map(str, words)]) == status
        return "".join(capsys.readouterr())

    return run


def test_a_rule_has_its_chips_releases_fix_source_and_two_programs(explain):
    rule, text = every_rule()["bfloat16-cast"], explain("bfloat16-cast")
    for part in ("910A, 310P; every CANN release", rule.cure[:30], "a log from a chip", "https://github.com/"):
        assert part in text
    assert text.count("    import torch_npu\n") == 2 and "npusim run --chip 310P" in text


def test_the_programs_do_what_the_text_says(explain, tmp_path):
    _, broken, twin = explain("rank-limit").split("program.py):\n")
    for text, status in ((broken.partition("\nThis one")[0], 1), (twin, 0)):
        done = subprocess.run([sys.executable, "-c", f"if True:{text}"], capture_output=True, text=True)
        assert (done.returncode, "[rank-limit]" in done.stderr) == (status, bool(status))


@pytest.mark.parametrize("name", ["npu_quant_matmul", "torch_npu.npu_quant_matmul", "torch.ops.npu.npu_quant_matmul"])
def test_a_custom_operator_has_its_support_and_rules_by_chip(explain, name):
    text = explain(name)
    assert "aclnnQuantMatmul" in text and "By chip" in text and "  npu_quant_matmul.width (error;" in text


def test_an_aten_operator_has_its_kernel_s_dtypes(explain):
    assert explain("torch.mm") == explain("aten::mm.out")
    assert "aclnnMm takes float32, float16" in explain("mm")
    assert "copied to the CPU and back" in explain("torch.linalg.eig")


@pytest.mark.parametrize("rule_id", ERRORS)
def test_an_error_from_a_card_finds_its_rule(rule_id):
    assert [rule.id for rule in matching.rules_for(ERRORS[rule_id])][:1] == [rule_id]


@pytest.mark.parametrize(
    "text",
    [
        "call aclnnStack failed, error code is 561000\nEZ9999: Inner Error! Op Pack does not has any binary.",
        "call aclnnInplaceZero failed, error code is 561103",
        "ModuleNotFoundError: No module named 'yaml'",
        "IndexError: index 5 is out of bounds for dimension 0 with size 3",
    ],
)
def test_another_error_finds_none(explain, text):
    assert "No rule matches" in explain(text, status=1)


def test_our_own_error_finds_the_rule_that_it_names():
    assert matching.rules_for("x\nnpusim: Merge them. [rank-limit]") == [every_rule()["rank-limit"]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_log_is_read_as_it_was_saved(explain, tmp_path, encoding):
    (tmp_path / "log").write_bytes(f"报错\r\n\x1b[31m{ERRORS['rank-limit']}\x1b[0m\r\n".encode(encoding))
    assert explain(tmp_path / "log") == explain(ERRORS["rank-limit"])


def test_bad_input_is_refused_with_its_cause(explain, tmp_path):
    assert "rank-limit" in explain("rank_limt", status=2)
    assert "npu_rms_norm" in explain("npu_rmsnorm", status=2)
    assert "over 1 MiB" in explain("/dev/zero", status=2)
    assert "cannot read" in explain(tmp_path, status=2)
    assert "no text" in explain(" ", status=2)


def test_a_finding_on_the_page_opens_to_the_same_text():
    findings = [Finding(name, "error", Site("a.py", 1, ""), "m", "c") for name in ("rank-limit", "a-project-s-own")]
    html = page.render(Report(["a.py"], [], findings=findings))
    assert html.count("<details>") == 1 and escape(article.of_rule(every_rule()["rank-limit"])) in html


def test_nearly_every_recorded_message_finds_its_rule():
    some = [(rule_id, text) for rule_id, text in messages.recorded().items() if text and rule_id in every_rule()][::10]
    found = [rule_id for rule_id, text in some if every_rule()[rule_id] in matching.rules_for(text)]
    assert len(found) >= 0.9 * len(some) > 0
