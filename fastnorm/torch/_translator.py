"""Takes a node of an ATen graph through its translation, or says why it cannot."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np
import torch
from torch import fx

from fastnorm.arrays.region import placeholder
from fastnorm.graph.ir import Graph
from fastnorm.graph.trace import Trace, Tracer
from fastnorm.graph.translating import as_tracer, require
from fastnorm.operators.base import Traced
from fastnorm.torch._captured import is_view
from fastnorm.torch._compat import hint, is_lazy_zeros, outside_tracing, parameters_of, tree_leaves
from fastnorm.torch._half_types import stays_wide
from fastnorm.torch._tensors import DTYPES, Example, example_of, tensors_in
from fastnorm.torch.translations.table import TRANSLATIONS, AtenCall, rounded

# A node's value is a tensor, a length, or a list of tensors.
Translated: TypeAlias = Tracer | int | list[Tracer]
# A translation raises these for arguments that it does not take.
_REFUSALS = ValueError, TypeError, LookupError, ArithmeticError
# The result's own dtype, and where it is stored, tell all that these do.
_UNREAD = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_LARGEST_TRIED = 1 << 14  # elements
_ON_LENGTHS: dict[object, Callable[..., int]] = {
    **{getattr(operator, name): getattr(operator, name) for name in "add sub mul floordiv mod neg".split()},
    torch.sym_max: max,
    torch.sym_min: min,
    torch.ops.aten.sym_size.int: lambda x, axis: x.shape[axis],
    torch.ops.aten.sym_numel.default: lambda x: x.size,
}


def is_length(node: fx.Node) -> bool:
    return node.target in _ON_LENGTHS and isinstance(example_of(node), int | torch.SymInt)


def translated(trace: Trace, node: fx.Node, values: Mapping[fx.Node, Translated]) -> Translated:
    given, named = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is operator.getitem:
        return given[0][given[1]]
    if is_length(node):
        return _ON_LENGTHS[node.target](*given)
    arguments, keywords = list(given), {}
    for parameter in parameters_of(node)[len(given) :]:
        value = named.get(parameter.name, parameter.default_value)
        if not parameter.kwarg_only:
            arguments.append(value)
        elif parameter.name not in _UNREAD:
            keywords[parameter.name] = value
    examples = tree_leaves(example_of(node))
    call = AtenCall(trace, node, DTYPES[examples[0].dtype])
    made = TRANSLATIONS[str(node.target)](call, *arguments, **keywords)

    def cast(result: Traced, dtype: np.dtype) -> Tracer:
        return as_tracer(result.astype(dtype, copy=False) if stays_wide(node) else rounded(result, dtype))

    if isinstance(made, Sequence):
        return [cast(result, DTYPES[example.dtype]) for result, example in zip(made, examples)]
    return cast(made, call.dtype)


def _check(example: Example) -> None:
    if not isinstance(example, torch.Tensor):
        require(isinstance(example, int | torch.SymInt), "it takes or gives what is no tensor or length")
        require(hint(example) is not None, "a number depends on data")
        return
    require(example.device.type == "cpu", f"a tensor is on {example.device}")
    require(example.layout == torch.strided and not example.is_nested, "a tensor is not dense")
    require(example.dtype in DTYPES, f"fastnorm does not compute in {example.dtype}")
    require(not is_lazy_zeros(example), "a tensor of zeros has no memory")
    require(not example.is_neg(), "a tensor is lazily negated")
    require(None not in map(hint, example.shape), "a length depends on data")


def _shape(example: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(hint, example.shape))


def _last_result_used(node: fx.Node) -> int:
    return max((user.args[1] for user in node.users if user.target is operator.getitem), default=0)


def _try(node: fx.Node) -> None:
    """Translate the node alone, at the lengths that Dynamo saw."""
    examples = tree_leaves(example_of(node))
    trace = Trace(Graph(widens=True))
    values: dict[fx.Node, Translated] = {}
    for source in node.all_input_nodes:
        if isinstance(example := example_of(source), torch.Tensor):
            values[source] = trace.input(placeholder(_shape(example), DTYPES[example.dtype]))
        else:
            values[source] = hint(source.meta["val"])
    made = translated(trace, node, values)
    if isinstance(made, list):
        last = _last_result_used(node)
        require(last < len(made), f"its result {last} is used")
    for result, example in zip(made if isinstance(made, list) else [made], examples):
        if isinstance(result, Tracer):
            require(result.shape == _shape(example), f"fastnorm's result would have shape {result.shape}")


def _is_of_one_float_type(examples: Sequence[torch.Tensor]) -> bool:
    return len({example.dtype for example in examples}) == 1 and examples[0].is_floating_point()


def _stand_in(node: fx.Node) -> Example:
    example = example_of(node)
    if not isinstance(example, torch.Tensor):
        return hint(example)
    make = torch.empty if example.is_floating_point() else torch.zeros
    return make(_shape(example), dtype=example.dtype, device="cpu")


def _try_in_pytorch(node: fx.Node) -> None:
    """Tracing lets through some dtypes and numbers that PyTorch's kernels refuse. They must raise as ever.

    Large operators on one float type are not tried, since that would take as long as an eager call.
    """
    examples = tensors_in(list(map(example_of, (node, *node.all_input_nodes))))
    if is_length(node) or is_view(node):
        return
    if _is_of_one_float_type(examples) and max(map(math.prod, map(_shape, examples))) > _LARGEST_TRIED:
        return
    with outside_tracing():
        arguments, keywords = fx.node.map_arg((node.args, node.kwargs), _stand_in)
        try:
            node.target(*arguments, **keywords)
        except RuntimeError as error:
            raise ValueError(f"PyTorch refuses it: {error}".splitlines()[0]) from error


def _description(example: Example) -> object:
    """Return all that a trial can see of a value, which must be of a kind that fastnorm takes."""
    _check(example)
    if not isinstance(example, torch.Tensor):
        return hint(example)
    return example.dtype, _shape(example), tuple(map(hint, example.stride()))


class Trials:
    """Tries the nodes of a graph. A model's layers repeat, so nodes that are alike share one trial."""

    def __init__(self) -> None:
        self._descriptions = cache(lambda node: _description(example_of(node)))
        self._passed: set[tuple[object, ...]] = set()

    def _kind(self, node: fx.Node) -> tuple[object, ...]:
        require(is_length(node) or str(node.target) in TRANSLATIONS, "fastnorm has no such operator")
        if isinstance(example := example_of(node), Sequence):
            results: object = *map(_description, example), _last_result_used(node)
        else:
            results = self._descriptions(node)
        # As text, 1 differs from 1.0 and from True.
        arguments = repr(fx.node.map_arg((node.args, node.kwargs), self._descriptions))
        return node.target, arguments, results, stays_wide(node)

    def refusal(self, node: fx.Node) -> str | None:
        """Return the reason why PyTorch must run the node, if there is one."""
        try:
            if (kind := self._kind(node)) not in self._passed:
                with np.errstate(all="ignore"):
                    _try(node)
                _try_in_pytorch(node)
                self._passed.add(kind)
        except _REFUSALS as error:
            return str(error)
        return None
