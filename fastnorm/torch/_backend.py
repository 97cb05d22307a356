"""From a graph that Dynamo captured to a function that runs it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from fastnorm.arrays.arguments import choice
from fastnorm.runtime.precision import PRECISIONS
from fastnorm.torch import _gradients
from fastnorm.torch._captured import in_eager_layout, inputs_of, is_weight
from fastnorm.torch._partition import partitioned, side_effect
from fastnorm.torch._whole import keep_whole
from fastnorm.torch.translations import DECOMPOSED


def backend(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. The only option is ``"precision"``; Inductor's `mode` has no effect."""
    others = dict(options or {})
    precision = others.pop("precision", "default")
    choice("torch.compile", "precision", precision, PRECISIONS)
    if others:
        raise ValueError(f"torch.compile: fastnorm's only option is 'precision', not {list(others)}")
    original = fx.GraphModule(module, copy.deepcopy(module.graph))
    records = _gradients.are_recorded(module)
    if records:
        if reason := _gradients.obstacle(module):
            return _gradients.in_pytorch(original, reason)
        _gradients.drop_switches(module.graph)
    with torch.set_grad_enabled(torch.is_grad_enabled() and not records):
        run, aten = _inference(module, examples, precision)
    if effect := side_effect(aten):
        run = _gradients.in_pytorch(original, effect) if records else run
    else:
        run = in_eager_layout(run, original, examples)
        run = _gradients.Deferred(original, run) if records else run
    return _gradients.with_tangents(run, original)


def _inference(
    module: fx.GraphModule, examples: Sequence[Any], precision: str
) -> tuple[Callable[..., Any], fx.Graph]:
    """The function, and its graph of ATen operators. `module` is used up."""
    graphs = []

    def compile_aten(aten: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        graphs.append(aten.graph)
        weights = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        return make_boxed_func(partitioned(aten, weights, precision))

    for node in filter(is_weight, inputs_of(module)):
        node.meta.setdefault("tensor_dict", {}).setdefault("_dynamo_static_input_type", "unguarded")
    keep_whole(module.graph)
    module.recompile()
    decompositions = get_decompositions([getattr(torch.ops.aten, name) for name in DECOMPOSED])
    compiler = aot_autograd(
        fw_compiler=compile_aten, decompositions=decompositions, keep_inference_input_mutations=True
    )
    return compiler(module, examples), graphs[0]
