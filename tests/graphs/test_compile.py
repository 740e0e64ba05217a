"""torch.compile, torch.export and the torchair interfaces."""

import functools
import importlib
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

import torch_npu
from npusim.device import compat

BACKENDS = ("inductor", "npu", "npugraphs", "npugraph_ex")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture(scope="module")
def llama():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples")
        return importlib.import_module("llama")


@pytest.fixture
def torchair():
    import torchair

    return torchair


def fused(x, weight):
    return torch_npu.npu_swiglu(torch_npu.npu_rms_norm(x, weight)[0]) + torch.tensor([1.0], device=x.device)


def fused_inputs(rows=3):
    return torch.randn(rows, 8, device="npu"), torch.randn(8, device="npu")


@pytest.mark.parametrize("how", ["graph", "inductor", "npugraph_ex"])
def test_the_example_decodes_the_same_tokens(llama, how):
    model = llama.Llama(llama.Config(layers=1)).to("npu", torch.bfloat16)
    wrap = llama.as_graph if how == "graph" else functools.partial(torch.compile, backend=how, fullgraph=True)
    expected = llama.generate(model, b"A mock", 12)
    assert len(set(expected[6:])) > 3
    assert llama.generate(model, b"A mock", 12, wrap) == expected


@pytest.mark.parametrize("backend", [*BACKENDS, "aot_eager"])
def test_values_and_gradients_with_dynamic_shapes(backend):
    compiled = torch.compile(fused, backend=backend, fullgraph=True, dynamic=True)
    for rows, stance in ((3, "default"), (5, "fail_on_recompile")):
        inputs = [tensor.requires_grad_() for tensor in fused_inputs(rows)]
        with torch.compiler.set_stance(stance):
            results = compiled(*inputs), fused(*inputs)
        assert_close(*((result, torch.autograd.grad(result.sum(), inputs)) for result in results))


def test_the_example_exports_with_a_dynamic_length(llama):
    model = llama.Llama(llama.Config(layers=1)).to("npu", torch.bfloat16)
    short, long = (torch.randint(128, (2, length), device="npu") for length in (5, 9))
    exported = torch.export.export(model, (short,), dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}])
    assert torch.ops.npu.npu_fusion_attention.default in {node.target for node in exported.graph.nodes}
    assert torch.equal(exported.module()(long), model(long))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_write_that_the_schema_hides_is_kept(backend):
    q, k, cos, sin = (torch.randn(1, 2, 1, 128, device="npu").half() for _ in range(4))
    expected = torch_npu.npu_apply_rotary_pos_emb(q.clone(), k.clone(), cos, sin)

    def rotate(q, k):
        torch_npu.npu_apply_rotary_pos_emb(q, k, cos, sin)

    torch.compile(rotate, backend=backend, fullgraph=True)(q, k)
    assert_close((q, k), expected)


def test_the_default_backend_leaves_cpu_graphs_to_inductor(monkeypatch):
    from torch._inductor import compile_fx

    graphs = []
    monkeypatch.setattr(compile_fx, "compile_fx", lambda graph, *rest, **options: graphs.append(graph) or graph.forward)
    compiled = torch.compile(lambda x: x + 1, options={"npu_backend": "mlir"})
    assert (compiled(torch.ones(1, device="npu")).item(), len(graphs)) == (2, 0)
    assert (compiled(torch.ones(1)).item(), len(graphs)) == (2, 1)


def test_device_queries_and_autocast_break_no_graph():
    def step(x):
        assert torch.npu.is_available() and x.is_npu and "Ascend" in torch.npu.get_device_name(0)
        with torch.npu.amp.autocast(), torch.autocast("npu", enabled=False):
            exact = x @ x
        with torch.npu.amp.autocast(dtype=torch.bfloat16):
            rough = x @ x
        return exact + torch.npu.current_device(), rough, torch.ones(1).npu() * torch.npu.device_count()

    x = torch.randn(4, 4, device="npu")
    assert_close(torch.compile(step, fullgraph=True)(x), step(x))


@pytest.mark.skipif(compat.TORCH < (2, 13), reason="older releases of Dynamo do not trace torch.accelerator's streams")
@pytest.mark.parametrize("backend", ["inductor", "npugraph_ex"])
def test_streams_and_events_break_no_graph(backend):
    side = torch.npu.Stream()

    def step(x):
        done = torch.npu.Event()
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            y = x + 1
            done.record()
        torch.npu.current_stream().wait_event(done)
        return y * 2

    assert torch.compile(step, backend=backend, fullgraph=True)(torch.ones(1, device="npu")).item() == 4
    assert torch.npu.current_stream() == torch.npu.default_stream()


def test_the_simulator_itself_is_never_compiled():
    @torch.compiler.disable(recursive=False)
    def opaque(x, weight):
        torch.npu.memory_allocated()
        return torch_npu.npu_rms_norm(x.half() @ x.half().t() @ x.half(), weight.half())[0]

    counter = CompileCounter()
    torch.compile(lambda x, weight: opaque(x + 1, weight), backend=counter)(*fused_inputs())
    assert (counter.frame_count, counter.op_count) == (1, 1)


def test_a_compiled_function_can_be_captured(captured):
    x, weight = fused_inputs()
    compiled = torch.compile(lambda x: torch_npu.npu_rms_norm(x, weight)[0] + 1)
    graph, y = captured(lambda: compiled(x))
    x.normal_()
    graph.replay()
    assert torch.equal(y, compiled(x))


@pytest.mark.filterwarnings("ignore:.*fall back")
def test_a_capturing_backend_refuses_what_a_capture_refuses(torchair):
    def larger(x):
        return torch.fmax(x, -x)

    x, config = -torch.ones(1, device="npu"), torchair.CompilerConfig()
    for legal in ("npu", "npugraphs", torchair.get_npu_backend(compiler_config=config)):
        assert torch.compile(larger, backend=legal)(x).item() == 1
    assert torch.compile(larger, backend="npugraph_ex", options={"force_eager": True})(x).item() == 1
    torch.compiler.reset()
    config.mode = "reduce-overhead"
    for capturing in ("npugraph_ex", torchair.get_npu_backend(compiler_config=config)):
        with pytest.raises(RuntimeError, match="capture-cpu-fallback"):
            torch.compile(larger, backend=capturing)(x)


@pytest.mark.parametrize(("clone_output", "first"), [(False, 3), (True, 2)])
def test_npugraph_ex_overwrites_its_last_results(clone_output, first):
    count = torch.zeros(1, device="npu")
    step = torch.compile(lambda: count.add_(1) + 1, backend="npugraph_ex", options={"clone_output": clone_output})
    results = [step(), step()]
    assert [result.item() for result in results] == [first, 3]


def test_printing_survives_compiling(capsys):
    def step(x):
        torch.npu.super_kernel_scope_begin("all")
        torch_npu.print_npugraph_tensor(x + 1)
        return x * 2

    for backend in ("npugraph_ex", "aot_eager"):
        torch.compile(step, backend=backend, fullgraph=True)(torch.zeros(1, device="npu"))
        assert capsys.readouterr().out == "tensor([1.]), shape=(1,), dtype=torch.float32\n"


def test_torchair_is_one_package_under_both_names(torchair):
    from torch_npu.npu.npugraph_ex.scope import limit_core_num
    from torchair.configs.compiler_config import CompilerConfig

    from torch_npu.dynamo.torchair import CompilerConfig as Same

    assert CompilerConfig is Same is torch_npu.dynamo.torchair.CompilerConfig
    assert limit_core_num is torch.npu.npugraph_ex.scope.limit_core_num


def test_a_converter_is_registered_but_never_builds_a_graph(torchair):
    from torchair.ge import DataType, Format, Tensor, TensorSpec

    @torchair.register_fx_node_ge_converter(torch.ops.npu.npu_fast_gelu.default)
    def convert(x: Tensor, meta_outputs: TensorSpec = None):
        return torchair.ge.custom_op("FastGelu", inputs={"x": x}, outputs=["y"])

    x = torch.randn(4).npu()
    compiled = torch.compile(lambda x: torch_npu.npu_fast_gelu(x), backend=torchair.get_npu_backend())
    torch.testing.assert_close(compiled(x), torch_npu.npu_fast_gelu(x))
    assert (DataType.DT_INT16, DataType.DT_BF16, DataType.DT_MAX, Format.FORMAT_FRACTAL_NZ.value) == (6, 27, 42, 29)
    for effect in (lambda: convert(x), Tensor, lambda: torchair.ge.attr.Int(1)):
        with pytest.raises(NotImplementedError, match="graph engine"):
            effect()
    with pytest.raises(TypeError, match="must be an operator"):
        torchair.register_fx_node_ge_converter("npu_fast_gelu")


def test_settings_are_checked(torchair):
    config = torchair.CompilerConfig()
    config.experimental_config.frozen_parameter = True
    assert config.experimental_config.frozen_parameter.value == "1"
    assert not torchair.CompilerConfig().experimental_config.frozen_parameter
    with pytest.raises(ValueError, match="max-autotune"):
        config.mode = "fast"
    with pytest.raises(ValueError, match="frozen_parameter"):
        config.experimental_config.frozen_parameters = True
    with pytest.warns(UserWarning, match="writes no file"):
        config.debug.graph_dump.type = "py"
    with pytest.raises(Exception, match="Invalid option 'eager'"):
        torch.compile(fused, backend="npugraph_ex", options={"eager": True})(*fused_inputs())


def test_custom_passes_and_decompositions_change_the_graph(torchair):
    def cosine_for_sine(graph, inputs, config):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default

    config = torchair.CompilerConfig()
    config.post_grad_custom_post_pass = cosine_for_sine
    tangent_is_sine = {torch.ops.aten.tan.default: torch.sin}
    backend = torchair.get_npu_backend(compiler_config=config, custom_decompositions=tangent_is_sine)
    x = torch.randn(3, device="npu")
    assert_close(torch.compile(lambda x: x.tan(), backend=backend)(x), x.cos())


def test_a_registered_replacement_is_applied(monkeypatch):
    from torch._inductor.pattern_matcher import PatternMatcherPass

    from torch_npu.dynamo import _backend

    monkeypatch.setattr(_backend, "_replacements", PatternMatcherPass())
    x = torch.randn(3, device="npu")
    torch.npu.npugraph_ex.register_replacement(lambda x: x.sin().exp(), lambda x: x.cos(), [x])
    assert_close(torch.compile(lambda x: x.sin().exp() + 1, backend="npugraph_ex")(x), x.cos() + 1)


def test_a_server_may_turn_on_the_autograd_cache_and_wrap_the_compiler():
    from npugraph_ex import CompilerConfig, get_compiler, get_npu_backend, npu_fx_compiler
    from npugraph_ex.configs.compiler_config import _process_kwargs_options

    config, seen, x = CompilerConfig(), [], torch.randn(3, device="npu")
    options = {"force_eager": True, "post_grad_custom_pre_pass": lambda graph, *_: seen.append(graph)}
    _process_kwargs_options(config, {"options": options})
    with torch._functorch.config.patch(enable_autograd_cache=True, bundled_autograd_cache=True):
        assert_close(torch.compile(lambda x: x.sin(), backend=get_npu_backend(compiler_config=config))(x), x.sin())
    compiled = get_compiler(config)(seen[0], [x])
    assert compiled.get_code() is None and torch.equal(compiled(x)[0], x.sin())
    with pytest.raises(NotImplementedError, match="Delete the compile cache"):
        compiled.load_artifacts(npu_fx_compiler._CompiledFxArtifacts())


def test_cache_compile_and_scopes(torchair):
    def step(x, weight):
        with torchair.scope.npu_stream_switch("side"), torch.npu.npugraph_ex.scope.limit_core_num(4, 8):
            return fused(torchair.scope.npu_wait_tensor(x, weight), weight)

    inputs = fused_inputs()
    for package in (torchair, torch.npu.npugraph_ex):
        assert_close(package.inference.cache_compile(step)(*inputs), fused(*inputs))


def test_compile_fx_takes_an_aten_graph():
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.ones(2, device="npu")
    graph = make_fx(lambda x: (x * 3,))(x)
    assert torch.npu.npugraph_ex.compile_fx(graph, [x], {"clone_output": True})(x + 1)[0].tolist() == [6, 6]


def test_dynamo_is_loaded_only_on_demand_and_may_come_first(run_python):
    run_python("""
        import sys, torch, torch_npu
        with torch.npu.graph(torch.npu.NPUGraph()):
            torch.ones(1, device="npu")
        assert "torch._dynamo" not in sys.modules
    """)
    run_python("import torch._dynamo, torch_npu; torch._dynamo.lookup_backend('npugraph_ex')")
