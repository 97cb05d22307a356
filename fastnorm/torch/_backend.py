"""From a graph that Dynamo captured to a function that runs it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from fastnorm.arrays.arguments import choice
from fastnorm.runtime.precision import PRECISIONS
from fastnorm.torch._captured import in_eager_layout, inputs_of, is_weight
from fastnorm.torch._gradients import differentiation, unless_transformed
from fastnorm.torch._partition import has_effects, partitioned
from fastnorm.torch._report import reported
from fastnorm.torch._whole import keep_whole
from fastnorm.torch._writes import misread_write
from fastnorm.torch.translations.decompositions import decompositions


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
    if reason := differentiation(module) or misread_write(module):
        return reported(module.forward, [f"all of a graph: {reason}"])
    original = fx.GraphModule(module, copy.deepcopy(module.graph))
    return unless_transformed(partial(_inference, module, original, examples, precision), original)


def _inference(
    module: fx.GraphModule, original: fx.GraphModule, examples: Sequence[Any], precision: str
) -> Callable[..., Any]:
    """`module` is used up, and `original` is a copy of it."""
    graphs = []

    def compile_aten(aten: fx.GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        graphs.append(aten.graph)
        weights = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        return make_boxed_func(partitioned(aten, weights, precision))

    for node in filter(is_weight, inputs_of(module)):
        node.meta.setdefault("tensor_dict", {}).setdefault("_dynamo_static_input_type", "unguarded")
    keep_whole(module.graph)
    module.recompile()
    compiler = aot_autograd(
        fw_compiler=compile_aten, decompositions=decompositions(), keep_inference_input_mutations=True
    )
    run = compiler(module, examples)
    return run if has_effects(graphs[0]) else in_eager_layout(run, original, examples)
