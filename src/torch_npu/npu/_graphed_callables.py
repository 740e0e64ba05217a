"""The work of `make_graphed_callables`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

# Captures a function, and returns the graph's `replay` and what the function returned.
Capturer = Callable[[Callable[[], Any]], tuple[Callable[[], None], Any]]


def _refill(statics: Sequence[torch.Tensor], given: Sequence[torch.Tensor]) -> None:
    for static, tensor in zip(statics, given):
        if static.data_ptr() != tensor.data_ptr():
            static.detach().copy_(tensor)


class _Graphed:
    """One callable with its two graphs and the tensors that they read and write."""

    def __init__(self, function: Callable[..., Any], samples: tuple[Any, ...], allow_unused: bool) -> None:
        self.function, self.samples, self.allow_unused = function, samples, allow_unused
        self.inputs = tree_leaves(samples)
        self.parameters: list[torch.Tensor] = []
        if not all(isinstance(sample, torch.Tensor) for sample in self.inputs):
            raise RuntimeError("The sample_args for each callable must contain only Tensors.")
        if isinstance(function, torch.nn.Module):
            if function._forward_pre_hooks or function._forward_hooks or function._backward_hooks:
                raise RuntimeError("Modules must not have hooks registered yet. Add them after graphing.")
            if any(buffer.requires_grad for buffer in function.buffers()):
                raise RuntimeError("In a graphed module only parameters may be trainable, and a buffer is.")
            self.parameters = list(function.parameters())

    def _gradients(self, outputs: list[torch.Tensor], seeds: list[torch.Tensor]) -> list[torch.Tensor | None]:
        """One for each input and parameter."""
        leaves = [*self.inputs, *self.parameters]
        roots, wanted = ([tensor for tensor in group if tensor.requires_grad] for group in (outputs, leaves))
        found = iter(torch.autograd.grad(roots, wanted, seeds, allow_unused=self.allow_unused) if roots else ())
        return [next(found, None) if leaf.requires_grad else None for leaf in leaves]

    def warm_up(self) -> None:
        outputs = tree_leaves(self.function(*self.samples))
        self._gradients(outputs, [torch.zeros_like(output) for output in outputs if output.requires_grad])

    def capture_forward(self, capture: Capturer) -> None:
        self.replay_forward, result = capture(lambda: self.function(*self.samples))
        self.outputs, self.structure = tree_flatten(result)

    def capture_backward(self, capture: Capturer) -> None:
        self.seeds = [torch.zeros_like(output) for output in self.outputs if output.requires_grad]
        self.replay_backward, self.gradients = capture(lambda: self._gradients(self.outputs, self.seeds))
        # The captured autograd graph would tie the parameters' accumulators to the capture's stream.
        self.outputs = [output.detach().requires_grad_(output.requires_grad) for output in self.outputs]

    def __call__(self, *args: Any) -> Any:
        given = tree_leaves(args)
        if len(given) != len(self.inputs):
            raise RuntimeError(f"The callable was graphed with {len(self.inputs)} tensors, but got {len(given)}.")
        return tree_unflatten(list(_Replay.apply(self, *given, *self.parameters)), self.structure)

    def installed(self) -> Callable[..., Any]:
        module = self.function
        if not isinstance(module, torch.nn.Module):
            return self
        eager, graphed_in_training = module.forward, module.training
        module.forward = lambda *args: (self if module.training == graphed_in_training else eager)(*args)
        return module


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: _Graphed, *given: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.graphed = graphed
        _refill(graphed.inputs, given)
        graphed.replay_forward()
        outputs = tuple(output.detach() for output in graphed.outputs)
        ctx.mark_non_differentiable(*(new for new, old in zip(outputs, graphed.outputs) if not old.requires_grad))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        graphed = ctx.graphed
        _refill(graphed.seeds, [grad for grad, output in zip(grads, graphed.outputs) if output.requires_grad])
        graphed.replay_backward()
        return None, *(None if gradient is None else gradient.detach() for gradient in graphed.gradients)


def graphed_callables(
    functions: tuple[Any, ...], samples: tuple[Any, ...], warm_ups: int, allow_unused: bool, capture: Capturer
) -> tuple[Callable[..., Any], ...]:
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError("make_graphed_callables does not support the autocast caching. Pass cache_enabled=False.")
    if len(functions) != len(samples):
        raise RuntimeError(f"sample_args needs a tuple for each of {len(functions)} callables, but has {len(samples)}.")
    everything = [_Graphed(function, sample, allow_unused) for function, sample in zip(functions, samples)]
    for graphed in everything:
        for _ in range(warm_ups):
            graphed.warm_up()
    for graphed in everything:  # in the order of a training step, because the graphs share a pool
        graphed.capture_forward(capture)
    for graphed in reversed(everything):
        graphed.capture_backward(capture)
    return tuple(graphed.installed() for graphed in everything)
