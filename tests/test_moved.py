"""What programs could name in npusim 0.1.0 still works. The two lists were made from that release."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import npusim
from npusim.integration.catalogue import every_rule

FIXTURES = Path(__file__).with_name("fixtures")


def test_every_module_and_name(run_python):
    run_python(f"""
        import importlib
        lines = [line.split() for line in open({str(FIXTURES / "names-0.1.0.txt")!r})]
        lines.sort(key=lambda line: "transfer_to_npu" in line[0])  # it changes torch for whatever follows
        modules = [(importlib.import_module(module), names) for module, *names in lines]
        missing = [(module.__name__, name) for module, names in modules for name in names if not hasattr(module, name)]
        assert not missing, missing
    """)


def test_every_rule_id():
    assert set((FIXTURES / "rules-0.1.0.txt").read_text().split()) - set(every_rule()) == set()


def test_an_old_path_gives_the_same_module():
    assert importlib.import_module("npusim.core.plans") is npusim.device.plans
    assert npusim.machine is npusim.target.machine
    assert "Total Count" in subprocess.check_output([sys.executable, "-m", "npusim.smi", "info", "-l"], text=True)


def test_an_operator_and_a_rule_declared_as_that_release_taught(run_python):
    done = run_python("""
        import torch, torch_npu
        from npusim.core.plans import Judge, planner
        from npusim.dtypes import FLOATS
        from npusim.ops.preconditions import SameDtype, limit
        from npusim.ops.registry import operator

        WIDTH, SAME = limit("mine.width", "takes 4 columns at most", "Split it."), SameDtype("mine", "self", "other")

        @operator("npu::mine(Tensor self, Tensor other) -> Tensor", dtypes={"self": FLOATS}, shape=lambda self: self)
        def mine(self, other):
            SAME.check(self, other)
            WIDTH.check(len(self) <= 4, len(self))
            return self * other.sum().item()

        @planner
        def watch(name, plan):
            if name == "npu::mine":
                plan.judges.append(Judge(lambda arguments: print("seen"), always=True, private_formats=True))

        x, graph = torch.ones(4, device="npu"), torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            y = torch.ops.npu.mine(x, x)
        graph.replay()
        print(y.tolist())
        for bad in ((x, x.half()), (x.repeat(2), x)):
            try:
                torch.ops.npu.mine(*bad)
            except RuntimeError as error:
                print(str(error).split()[-1])
    """)
    assert done.stdout.split("seen\n")[2:] == ["[4.0, 4.0, 4.0, 4.0]\n", "[mine.same_dtype]\n", "[mine.width]\n"]


@pytest.mark.parametrize("model", ["Operand", "Expert", "Matrix"])
def test_the_three_models_of_a_quantised_operand(model):
    operands, experts, products = (
        importlib.import_module(f"npusim.ops.{name}")
        for name in ("quant.operands", "matmul.experts", "collective.products")
    )
    x, weight = (torch.randint(-8, 8, shape, dtype=torch.int8) for shape in ((3, 4), (4, 5)))
    by_row, by_column = torch.rand(3), torch.rand(5)
    if model == "Operand":
        left, right = operands.operand("x", x), operands.operand("weight", weight, depth=4)
        found = operands.scaled_product(left.values, right.values, by_row, by_column)
    elif model == "Expert":
        stack = experts.Expert(weight[None], experts.weight_format(weight, None), scale=by_column[None])
        found = stack[0].multiply(x, by_row)
    else:
        found = products.multiply(products.Matrix(x, by_row), products.Matrix(weight, by_column))
    torch.testing.assert_close(found, x.float() @ weight.float() * by_row[:, None] * by_column)
