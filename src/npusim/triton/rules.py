"""What the chip refuses of a Triton kernel, and what it lets pass in silence."""

from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target.chips import A2_A3, FROM_A2, Family

CHIP = Rule(
    "triton.chip",
    "Triton-Ascend has no compiler for the 310P",
    "Use PyTorch's operators on this chip.",
    "vllm-project/vllm-ascend#7421",
    (Family.P310,),
    proof=Proof(
        """
            @triton.jit
            def fill(out):
                tl.store(out, 1.0)
            fill[(1,)](f32(1))
        """,
        chip="<<310P|910B>>",
    ),
)
HOST_TENSOR = Rule(
    "triton.host_tensor",
    "A kernel takes no CPU tensor",
    "Move the tensor to the device with .npu().",
    "triton-ascend:third_party/ascend/backend/driver.py",
    error=ValueError,
    proof="""
        @triton.jit
        def fill(out):
            tl.store(out, 1.0)
        fill[(1,)](<<torch.ones(1)|f32(1)>>)
    """,
)
GRID_SIZE = Rule(
    "triton.grid_size",
    "A grid has fewer than 65,536 programs, unless `TRITON_ALL_BLOCKS_PARALLEL=1`",
    "Launch one program for each vector core and loop inside it, or set TRITON_ALL_BLOCKS_PARALLEL=1.",
    "vllm-project/vllm-ascend#10138",
    proof="""
        @triton.jit
        def fill(out):
            tl.store(out + tl.program_id(0), 1.0)
        fill[(<<65536|64>>,)](f32(65536))
    """,
)
EMPTY_GRID = Rule(
    "triton.empty_grid",
    "Some releases of Triton-Ascend fail on a grid with no programs",
    "Skip the launch when there is nothing to do.",
    "triton-lang/triton-ascend#984",
    severity="warning",
    proof="""
        @triton.jit
        def fill(out):
            tl.store(out, 1.0)
        fill[(<<0|1>>,)](f32(1))
    """,
)
UNIFIED_BUFFER = Rule(
    "triton.unified_buffer",
    "A block must fit in the unified buffer: 192 KiB, or 256 KiB on the 950",
    "Use smaller blocks, and loop over them inside the kernel.",
    "triton-lang/triton-ascend#302",
    FROM_A2,
    proof="""
        @triton.jit
        def double(x, BLOCK: tl.constexpr):
            at = x + tl.arange(0, BLOCK)
            tl.store(at, 2 * tl.load(at))
        double[(1,)](f32(131072), <<131072|4096>>)
    """,
)
DOUBLE_BUFFER = Rule(
    "triton.double_buffer",
    "The compiler keeps two copies of many blocks, so one that fills over half of the unified buffer may not fit",
    "Halve the block, or launch with multibuffer=False.",
    "triton-lang/triton-ascend#302",
    FROM_A2,
    severity="warning",
    report_only=True,
    proof="""
        @triton.jit
        def double(x, BLOCK: tl.constexpr):
            at = x + tl.arange(0, BLOCK)
            tl.store(at, 2 * tl.load(at))
        double[(1,)](f32(32768), <<32768|16384>>)
    """,
)
FLOAT8 = Rule(
    "triton.float8",
    "Before the 950, the compiler fails on kernels that load or store float8",
    "Pass the tensor as uint8 and convert with bit operations, or use float16.",
    "flagos-ai/FlagTree#987",
    A2_A3,
    severity="warning",
    proof="""
        @triton.jit
        def fill(out):
            tl.store(out + tl.arange(0, 8), 1.0)
        fill[(1,)](<<e4m3|f16>>(8))
    """,
)
CHAIN = Rule(
    "triton.chained_booleans",
    "Triton-Ascend 3.2 takes only two operands for `and` and `or`",
    "Add parentheses: (a or b) or c.",
    "triton-lang/triton-ascend#2333",
    severity="warning",
    proof="""
        @triton.jit
        def fill(out):
            x = tl.load(out)
            if <<x > 1 or x < -1|(x > 1 or x < -1)>> or x == 0:
                tl.store(out, 1.0)
        fill[(1,)](f32(1))
    """,
)
BOOLEAN_SUM = Rule(
    "triton.boolean_cumsum",
    "The compiler fails on `tl.cumsum` of booleans",
    "Cast first: tl.cumsum(mask.to(tl.int32)).",
    "triton-lang/triton-ascend#2334",
    severity="warning",
    proof="""
        @triton.jit
        def count(x):
            at = x + tl.arange(0, 8)
            tl.store(at, tl.cumsum((tl.load(at) > 0)<<|.to(tl.int32)>>))
        count[(1,)](i32(8))
    """,
)
# By the feature that the survey found: the rule, and the compiler's words.
DOUBTS = {
    "float8": (FLOAT8, "bishengir-compile fails on float8"),
    "chain": (CHAIN, "chained boolean operators (A or B or C) are not supported"),
    "boolean sum": (BOOLEAN_SUM, "'hfusion.cumsum' op refuses an operand of i1"),
}
FLOAT64 = Rule(
    "triton.float64",
    "A kernel cannot compute in float64",
    "Cast the tensor to float32 before the launch.",
    "triton-lang/triton-ascend#939",
    A2_A3,
    proof="""
        @triton.jit
        def double(x):
            at = x + tl.arange(0, 8)
            tl.store(at, 2 * tl.load(at))
        double[(1,)](<<f64|f32>>(8))
    """,
)
OUT_OF_BOUNDS = Rule(
    "triton.out_of_bounds",
    "An access outside a tensor's memory reads or overwrites whatever lies there, or stops the card",
    "Give the access a mask, or a block pointer's access a boundary_check.",
    "hiyouga/LlamaFactory#10620",
    severity="warning",
    reads_values=True,
    proof="""
        @triton.jit
        def fill(out):
            at = tl.arange(0, 8)
            tl.store(out + at, 1.0<<|, mask=at < 6>>)
        fill[(1,)](f32(6))
    """,
)
UNDEFINED_PADDING = Rule(
    "triton.undefined_padding",
    "A load with no `other` gives zeros where its mask is false, and with `care_padding=False` random values",
    "Pass other=, such as 0 before a sum or -inf before a maximum.",
    "triton-ascend:python/triton/language/core.py",
    severity="warning",
    reads_values=True,
    proof="""
        @triton.jit
        def largest(x, out):
            at = tl.arange(0, 8)
            tl.store(out, tl.max(tl.load(x + at, mask=at < 6<<|, other=-1e30>>)))
        largest[(1,)](-f32(6), f32(1))
    """,
)
WRITE_CONFLICT = Rule(
    "triton.write_conflict",
    "Programs run in parallel, so of two that write one address either may be last",
    "Give each program its own addresses, or use an atomic operation.",
    "triton-ascend:docs/en/programming_guide.md",
    severity="warning",
    reads_values=True,
    proof="""
        @triton.jit
        def number(out):
            program = tl.program_id(0)
            tl.store(out<<| + program>>, program)
        number[(2,)](i32(2))
    """,
)
