"""Turns a graph that Dynamo captured into a function that runs it."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial

from torch import fx

from fastnorm.arrays.arguments import choice
from fastnorm.runtime.precision import PRECISIONS
from fastnorm.torch._captured import in_eager_layout, inputs_of, is_weight
from fastnorm.torch._compat import GraphFunction, compile_through_aten, mark_static_input
from fastnorm.torch._gradients import differentiation, unless_transformed
from fastnorm.torch._interpolate import keep_interpolate_whole
from fastnorm.torch._partition import has_effects, partitioned
from fastnorm.torch._report import reported
from fastnorm.torch._tensors import Example
from fastnorm.torch._writes import misread_write
from fastnorm.torch.translations.decompositions import decompositions


def backend(
    module: fx.GraphModule,
    examples: Sequence[Example],
    *,
    options: Mapping[str, str] | None = None,
    mode: str | None = None,
) -> GraphFunction:
    """Compile one of Dynamo's graphs. The only option is ``"precision"``; Inductor's `mode` has no effect."""
    unknown = dict(options or {})
    precision = unknown.pop("precision", "default")
    choice("torch.compile", "precision", precision, PRECISIONS)
    if unknown:
        raise ValueError(f"torch.compile: fastnorm's only option is 'precision', not {list(unknown)}")
    if reason := differentiation(module) or misread_write(module):
        return reported(module.forward, [f"all of a graph: {reason}"])
    original = fx.GraphModule(module, copy.deepcopy(module.graph))
    return unless_transformed(partial(_inference, module, original, examples, precision), original)


def _inference(
    module: fx.GraphModule, original: fx.GraphModule, examples: Sequence[Example], precision: str
) -> GraphFunction:
    """`module` is used up, and `original` is a copy of it."""
    graphs = []

    def compile_aten(aten: fx.GraphModule, static: Sequence[int]) -> GraphFunction:
        graphs.append(aten.graph)
        return partitioned(aten, static, precision)

    for node in filter(is_weight, inputs_of(module)):
        mark_static_input(node)
    keep_interpolate_whole(module.graph)
    module.recompile()
    run = compile_through_aten(module, examples, compile_aten, decompositions())
    return run if has_effects(graphs[0]) else in_eager_layout(run, original, examples)
