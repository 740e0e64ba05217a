"""The backend behind `torchair` and `npugraph_ex`. It generates no code: the traced graph runs operator by operator."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import pattern_matcher
from torch.fx import GraphModule

from npusim.graphs.compiled import AsIfReplayed
from torch_npu.dynamo._options import NPUGRAPH_EX, Options

_replacements = pattern_matcher.PatternMatcherPass()


def register_replacement(
    search_fn: Callable[..., Any],
    replace_fn: Callable[..., Any],
    example_inputs: Any,
    trace_fn: Any = pattern_matcher.fwd_only,
    extra_check: Callable[[Any], bool] = lambda match: True,
    search_fn_pattern: Any = None,
    scalar_workaround: dict[str, float | int] | None = None,
    skip_duplicates: bool = False,
) -> None:
    """Graphs compiled from now on call `replace_fn` wherever they would do what `search_fn` does."""
    pattern_matcher.register_replacement(
        search_fn,
        replace_fn,
        example_inputs,
        trace_fn,
        _replacements,
        extra_check=extra_check,
        scalar_workaround=scalar_workaround,
        search_fn_pattern=search_fn_pattern,
        skip_duplicates=skip_duplicates,
    )


def _in_effect(config: Options, options: Mapping[str, Any] | None) -> Options:
    """The settings that change what runs here, under `npugraph_ex`'s names, with `torch.compile`'s options on top."""
    if "debug" not in vars(config):
        settings = copy.copy(config)
        vars(settings).update({name: copy.copy(option) for name, option in vars(config).items()})
    else:
        settings = Options(NPUGRAPH_EX)
        settings.force_eager = bool(config.debug.run_eagerly) or config.mode.value == "max-autotune"
        settings.clone_output = bool(config.debug.aclgraph.enable_output_clone)
        settings.capture_limit = config.debug.aclgraph.static_capture_size_limit.setting
        settings.pattern_fusion_pass = bool(config.experimental_config.pattern_fusion_pass)
        settings.post_grad_custom_pre_pass = config.post_grad_custom_pre_pass.value
        settings.post_grad_custom_post_pass = config.post_grad_custom_post_pass.value
    for name, value in (options or {}).items():
        setattr(settings, name, value)
    return settings


def _runner(graph: GraphModule, settings: Options) -> Callable[..., Any]:
    if settings.force_eager:
        return graph.forward
    limit, error_mode = settings.capture_limit.setting, settings.capture_error_mode.value
    return AsIfReplayed(graph.forward, limit, error_mode, reuses_results=not settings.clone_output)


def compile_aten(
    graph: GraphModule, inputs: Any, config: Options, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Apply the user's passes to a graph that is in ATen's operators already."""
    settings = _in_effect(config, options)
    if settings.post_grad_custom_pre_pass:
        settings.post_grad_custom_pre_pass.value(graph, inputs, config)
    if settings.pattern_fusion_pass:
        _replacements.apply(graph)
    if settings.post_grad_custom_post_pass:
        settings.post_grad_custom_post_pass.value(graph, inputs, config)
    graph.recompile()
    return _runner(graph, settings)


def compile_traced(
    graph: GraphModule,
    inputs: list[Any],
    *,
    config: Options,
    decompositions: Mapping[Any, Callable[..., Any]] | None,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Dynamo's graph is lowered only for the user's passes: lowering drops writes that a schema does not declare."""
    if mode:
        raise ValueError(f"This backend takes its mode from CompilerConfig, so leave out mode={mode!r}.")
    settings = _in_effect(config, options)
    has_passes = settings.post_grad_custom_pre_pass or settings.post_grad_custom_post_pass
    if not (decompositions or has_passes or (settings.pattern_fusion_pass and _replacements.patterns)):
        return _runner(graph, settings)

    def lowered(aten: GraphModule, aten_inputs: list[Any]) -> Callable[..., Any]:
        eager = {**(options or {}), "force_eager": True}  # what is saved for backward must not be reused
        return torch._functorch.aot_autograd.make_boxed_func(compile_aten(aten, aten_inputs, config, eager))

    def for_inference(aten: GraphModule, aten_inputs: list[Any]) -> Callable[..., Any]:
        return torch._functorch.aot_autograd.make_boxed_func(compile_aten(aten, aten_inputs, config, options))

    lower = aot_autograd(fw_compiler=lowered, inference_compiler=for_inference, decompositions=decompositions)
    # A caller such as vLLM may have turned on AOTAutograd's cache, which holds only the code that Inductor generates.
    with torch._functorch.config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
        return lower(graph, inputs)
