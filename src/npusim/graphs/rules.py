"""What is illegal while a graph is being captured. `npusim.graphs` applies these."""

from npusim.rules.proof import Proof
from npusim.rules.rule import Rule
from npusim.target.chips import A2_A3
from npusim.target.errors import Code

_GRAPH = "pytorch:torch_npu/csrc/core/npu/NPUGraph.cpp"
_GENERATOR = "pytorch:torch_npu/csrc/aten/NPUGeneratorImpl.cpp"
_ACL = (Code.ACL, "PTA")
_UNSUPPORTED = (Code.NOT_SUPPORT, "PTA")

DEFAULT_STREAM = Rule(
    "capture-default-stream",
    "a graph cannot be captured on the default stream",
    "Use `with torch.npu.graph(g):`, which switches to a side stream.",
    _GRAPH,
    code=(Code.PARAM, "PTA"),
    proof="""
        x, graph = f32(4), torch.npu.NPUGraph()
        with torch.npu.stream(torch.npu.<<default_stream|Stream>>()):
            graph.capture_begin()
            x + 1
            graph.capture_end()
    """,
)
SETTINGS = Rule(
    "capture-settings",
    "a graph cannot be captured with `TASK_QUEUE_ENABLE=2` or `pin_memory_expandable_segments:True`",
    "Unset it in processes that capture graphs.",
    _GRAPH,
    code=_UNSUPPORTED,
    proof=Proof(
        """
            x = f32(4)
            with torch.npu.graph(torch.npu.NPUGraph()):
                x + 1
        """,
        env="TASK_QUEUE_ENABLE=<<2|1>>",
    ),
)
HOST_WAIT = Rule(
    "capture-host-wait",
    "`.item()`, `if tensor:`, `nonzero`, boolean masks and whatever else waits for a captured stream",
    "Keep the value on the device (torch.where, masked_fill), or read it before the capture.",
    "vllm-project/vllm-omni#4519",
    code=_ACL,
    proof="""
        x = f32(4)
        with torch.npu.graph(torch.npu.NPUGraph()):
            x.sum()<<.item()|>>
    """,
)
SYNCHRONIZE = Rule(
    "capture-synchronize",
    "synchronising a capturing device or a captured event, or querying a captured stream or event",
    "Synchronise before the capture or after the replay.",
    "pytorch:torch_npu/csrc/core/npu/NPUCachingAllocator.cpp",
    code=_ACL,
    proof="""
        x = f32(4)
        with torch.npu.graph(torch.npu.NPUGraph()):
            x + 1
        <<    |>>torch.npu.synchronize()
    """,
)
BLOCKING_COPY = Rule(
    "capture-blocking-copy",
    "a blocking copy between host and device during a capture; on another stream, unless the error mode allows it",
    "Make the tensor before the capture, or copy through pinned memory with non_blocking=True.",
    "vllm-project/vllm-ascend#12983",
    code=_ACL,
    proof="""
        x, host = f32(4), torch.ones(4).pin_memory()
        with torch.npu.graph(torch.npu.NPUGraph()):
            x.copy_(host<<|, non_blocking=True>>)
    """,
)
PAGEABLE_COPY = Rule(
    "capture-pageable-copy",
    "a non-blocking copy in a capture whose host tensor is not pinned",
    "Call .pin_memory() on the host tensor before the capture.",
    "pytorch:torch_npu/csrc/core/npu/CachingHostAllocator.cpp",
    code=_ACL,
    proof="""
        x, host = f32(4), torch.ones(4)<<|.pin_memory()>>
        with torch.npu.graph(torch.npu.NPUGraph()):
            x.copy_(host, non_blocking=True)
    """,
)
CPU_FALLBACK = Rule(
    "capture-cpu-fallback",
    "an operator that falls back to the CPU cannot be captured, because the fallback copies to the host",
    "Run the operator outside the graph, or use one that the chip has.",
    "pytorch:torch_npu/csrc/aten/VariableFallbackKernel.cpp",
    code=_ACL,
    proof="""
        x = f32(4)
        with torch.npu.graph(torch.npu.NPUGraph()):
            x.<<lgamma|log>>()
    """,
)
ACLOP = Rule(
    "capture-aclop",
    "aclop kernels cannot be captured: most operators under JIT compile or on an internal format, and a few always",
    "Call torch.npu.set_compile_mode(jit_compile=False), and set torch.npu.config.allow_internal_format = False.",
    "pytorch:torch_npu/csrc/core/npu/NPUGraphsUtils.h",
    code=_UNSUPPORTED,
    proof="""
        x = f32(4)
        torch.npu.set_compile_mode(jit_compile=<<True|False>>)
        with torch.npu.graph(torch.npu.NPUGraph()):
            x + x
    """,
)
RANDOM = Rule(
    "capture-random",
    "`bernoulli`, `randperm`, `rrelu`, `npu_fusion_attention` with dropout and, on the 950, `exponential_`",
    "Use torch.rand or npu_fusion_attention_v3, or draw the numbers outside the graph.",
    _GENERATOR,
    code=_UNSUPPORTED,
    proof="""
        with torch.npu.graph(torch.npu.NPUGraph()):
            torch.<<randperm|rand>>(4, device="npu")
    """,
)
GENERATOR_STATE = Rule(
    "capture-generator-state",
    "a capture cannot change the seed, or read or set the generator's offset",
    "Seed before the capture or between replays.",
    _GENERATOR,
    code=_UNSUPPORTED,
    proof="""
        torch.npu.manual_seed(0)
        with torch.npu.graph(torch.npu.NPUGraph()):
            <<torch.npu.manual_seed(1)|>>
            torch.rand(4, device="npu")
    """,
)
UNJOINED_STREAM = Rule(
    "capture-unjoined-stream",
    "a stream that joins a capture must be waited for before the capture ends",
    "End the capture with torch.npu.current_stream().wait_stream(side_stream).",
    "vllm-project/vllm-ascend#13792",
    code=_ACL,
    proof="""
        x, side = f32(4), torch.npu.Stream()
        with torch.npu.graph(torch.npu.NPUGraph()):
            side.wait_stream(torch.npu.current_stream())
            with torch.npu.stream(side):
                x + 1
            <<|torch.npu.current_stream().wait_stream(side)>>
    """,
)
NESTED_REPLAY = Rule(
    "capture-replay",
    "a graph cannot be replayed during a capture",
    "Call the inner graph's function instead, so that the outer graph captures its operators.",
    "vllm-project/vllm-omni#4519",
    code=_UNSUPPORTED,
    proof="""
        x, inner = f32(4), torch.npu.NPUGraph()
        with torch.npu.graph(inner):
            x.add_(1)
        with torch.npu.graph(torch.npu.NPUGraph()):
            <<inner.replay()|x.add_(1)>>
    """,
)
STREAMS = Rule(
    "capture-streams",
    "a graph keeps the streams that it captured, and one for collectives; with older drivers a card has about 2,000",
    "Capture fewer sizes, or whole models in place of pieces. Newer drivers allow more.",
    "vllm-project/vllm-ascend#9564",
    A2_A3,
    severity="warning",
    proof="""
        sides, graphs = [torch.npu.Stream() for _ in range(30)], [torch.npu.NPUGraph() for _ in range(<<70|2>>)]
        for graph in graphs:
            with torch.npu.graph(graph):
                for side in sides:
                    side.wait_stream(torch.npu.current_stream())
                    torch.npu.current_stream().wait_stream(side)
    """,
)
COPY_IN_GROUP = Rule(
    "capture-copy-in-group",
    "attention copies a query that is not contiguous, and the update of a task group with that copy can fail",
    "Call .contiguous() on the query before the group begins.",
    "sgl-project/sglang#9925",
    A2_A3,
    severity="warning",
    proof="""
        q, x = f16(1, 2, 2, 32)[..., :16]<<|.contiguous()>>, f16(1, 2, 2, 16)
        with torch.npu.graph(torch.npu.NPUGraph()):
            torch.npu.graph_task_group_begin(torch.npu.current_stream())
            torch_npu.npu_fused_infer_attention_score(q, x, x, num_heads=2, input_layout="BNSD")
            torch.npu.graph_task_group_end(torch.npu.current_stream())
    """,
)
