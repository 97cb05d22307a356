"""Turns a graph that Dynamo captured into a function that runs it."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial

from torch import fx

from fastnorm.arrays.arguments import choice
from fastnorm.runtime.collector import collecting_rarely
from fastnorm.runtime.precision import PRECISIONS
from fastnorm.torch._captured import in_eager_layout, inputs_of, is_weight
from fastnorm.torch._compat import GraphFunction, compile_through_aten, mark_static_input
from fastnorm.torch._gradients import differentiation, unless_transformed
from fastnorm.torch._group_norm import keep_group_norms_layout
from fastnorm.torch._half_products import faster_eagerly
from fastnorm.torch._interpolate import keep_interpolate_whole
from fastnorm.torch._partition import has_effects, partitioned
from fastnorm.torch._releases import naming_releases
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
    with naming_releases():
        if reason := differentiation(module) or misread_write(module):
            return _in_pytorch(module, reason)
        original = fx.GraphModule(module, copy.deepcopy(module.graph))
        return unless_transformed(partial(_inference, module, original, examples, precision), original)


def _in_pytorch(module: fx.GraphModule, reason: str) -> GraphFunction:
    return reported(module.forward, [f"all of a graph: {reason}"])


@collecting_rarely()
def _inference(
    module: fx.GraphModule, original: fx.GraphModule, examples: Sequence[Example], precision: str
) -> GraphFunction:
    """`module` is used up, and `original` is a copy of it."""
    lowered, reason = fx.Graph(), None

    def compile_aten(aten: fx.GraphModule, static: Sequence[int]) -> GraphFunction:
        nonlocal lowered, reason
        lowered, reason = aten.graph, faster_eagerly(aten.graph, precision)
        return aten.forward if reason else partitioned(aten, static, precision)

    for node in filter(is_weight, inputs_of(module)):
        mark_static_input(node)
    keep_interpolate_whole(module.graph)
    keep_group_norms_layout(module.graph)
    module.recompile()
    run = compile_through_aten(module, examples, compile_aten, decompositions())
    if reason:
        return _in_pytorch(original, reason)
    return run if has_effects(lowered) else in_eager_layout(run, original, examples)
