"""Calls that record gradients. Most never ask for them: they are of a model that lacks ``no_grad``.

So the results come from a plan, and a backward pass runs the graph again in PyTorch. After the first,
the graph counts as one that is being trained, and PyTorch runs it from the start.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.autograd import forward_ad

from fastnorm.torch._captured import examples_of, inputs_of, is_weight, results_of, shared_results
from fastnorm.torch._report import note_fallback, reported


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _views(results: Sequence[Any]) -> dict[int, int]:
    """From the place of each result that is a view of another, to the place of that one."""
    places = {id(one): at for at, one in enumerate(results) if _needs_gradient(one)}
    bases = {at: results[at]._base for at in places.values()}
    return {at: places[id(base)] for at, base in bases.items() if id(base) in places}


def _switches(graph: fx.Graph) -> list[fx.Node]:
    return graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)


def are_recorded(module: fx.GraphModule) -> bool:
    """Whether a call may add to autograd's graph."""
    is_enabled = torch.is_grad_enabled() or any(one.args[0] for one in _switches(module.graph))
    return is_enabled and any(map(_needs_gradient, examples_of(module.graph.nodes)))


def drop_switches(graph: fx.Graph) -> None:
    for node in _switches(graph):
        graph.erase_node(node)


def obstacle(module: fx.GraphModule) -> str | None:
    """Why a backward pass could not take up what a plan has left."""
    if not (torch.is_grad_enabled() and all(one.args[0] for one in _switches(module.graph)[-1:])):
        return "turns that on or off"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    inputs, outputs = (
        [one for one in values if isinstance(one, torch.Tensor)]
        for values in (examples_of(inputs_of(module)), results_of(module))
    )
    if any(one.device.type != "cpu" or one.layout != torch.strided for one in (*inputs, *outputs)):
        return "a tensor is sparse or not on the CPU"
    if not any(map(_needs_gradient, inputs)) or any(one.is_leaf and one.requires_grad for one in outputs):
        return "makes or returns a leaf"
    if any("autograd" in str(one.target) or "hook" in str(one.target) for one in _calls(module)):
        return "has its own use of autograd"
    views = _views(results_of(module))
    apart = set(shared_results(module)).difference(views, views.values())
    if any(results_of(module)[at].requires_grad for at in apart):
        return "a result shares memory with an input, or with one that it is no view of"
    return None


def _calls(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op.startswith("call")]


def in_pytorch(module: fx.GraphModule, reason: str) -> Callable[..., Any]:
    return reported(module.forward, [f"all of a graph: it records gradients, and {reason}"])


def _noted(module: fx.GraphModule, reason: str, *arguments: Any) -> Any:
    note_fallback(f"this call: {reason}")
    return module.forward(*arguments)


def with_tangents(run: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    """A plan would drop those of forward-mode differentiation, which ``no_grad`` does not turn off."""
    dual = partial(_noted, module, "forward-mode differentiation is on")
    return lambda *arguments: (run if forward_ad._current_level < 0 else dual)(*arguments)


class Deferred:
    """Runs `inference`, and leaves the recording of `module` until its gradients are asked for."""

    def __init__(self, module: fx.GraphModule, inference: Callable[..., Any]) -> None:
        self.module, self.inference = module, inference
        self.training: Callable[..., Any] | None = None
        self._hooked = partial(_noted, module, "hooks on saved tensors, such as a checkpoint's, are active")
        self.differentiable = list(map(_needs_gradient, results_of(module)))
        self._views, inputs = _views(results_of(module)), inputs_of(module)
        self.tensors = [at for at, one in enumerate(examples_of(inputs)) if isinstance(one, torch.Tensor)]
        # The caller may write into these before the backward pass, where eager PyTorch would not mind.
        self._copied = {at for at in self.tensors if not is_weight(inputs[at])}

    def __call__(self, *arguments: Any) -> Any:
        if self.training:
            return self.training(*arguments)
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            # A checkpoint calls again in the backward pass, and the same tensors must then be saved.
            return self._hooked(*arguments)
        kept = list(arguments)
        for at in self.tensors:
            if at in self._copied or kept[at].is_inference():  # autograd refuses to save those
                kept[at] = kept[at].clone()
        results = list(_Recomputed.apply(self, arguments, *kept))
        for at, base in self._views.items():
            view = results[at]
            results[at] = results[base].as_strided(view.shape, view.stride(), view.storage_offset())
        return results


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, graph: Deferred, arguments: Sequence[Any], *kept: Any) -> tuple[Any, ...]:
        context.graph, context.numbers = graph, [None if torch.is_tensor(one) else one for one in kept]
        context.save_for_backward(*(kept[at] for at in graph.tensors))
        context.set_materialize_grads(False)
        results = list(graph.inference(*arguments))
        for at, result in enumerate(results):
            if graph.differentiable[at]:
                results[at] = result.detach()  # autograd forbids writes into a view that is made here
        context.mark_non_differentiable(
            *(one for one, is_so in zip(results, graph.differentiable) if not is_so and torch.is_tensor(one))
        )
        return tuple(results)

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        graph, arguments, is_nested = context.graph, list(context.numbers), torch.is_grad_enabled()
        graph.training = graph.training or in_pytorch(graph.module, "they have been asked for")
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            for at, tensor in zip(graph.tensors, context.saved_tensors):
                # A view stops the inner pass short of the tensor's hooks, and of its own history.
                arguments[at] = tensor.view_as(tensor)
            results = graph.module.forward(*arguments)
        pairs = [(result, one) for result, one in zip(results, gradients) if one is not None]
        wanted = [at for at in graph.tensors if context.needs_input_grad[2 + at]]
        found: dict[int, Any] = {}
        if pairs:
            outputs, seeds = zip(*pairs)
            inputs = [arguments[at] for at in wanted]
            inner = torch.autograd.grad(outputs, inputs, seeds, create_graph=is_nested, allow_unused=True)
            found = dict(zip(wanted, inner))
        return None, None, *map(found.get, range(len(arguments)))
