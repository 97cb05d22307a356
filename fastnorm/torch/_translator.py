"""Takes a node of an ATen graph through its translation, or says why it cannot."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from fastnorm.arrays.region import placeholder
from fastnorm.graph.ir import Graph
from fastnorm.graph.trace import Trace, Tracer
from fastnorm.torch._halves import stays_wide
from fastnorm.torch._tensors import DTYPES, hint
from fastnorm.torch.translations.table import TRANSLATIONS, Call, require, rounded

# What a translation raises for arguments that it does not take.
_REFUSALS = ValueError, TypeError, LookupError, ArithmeticError
# The result's own dtype, and where it is stored, tell all that these do.
_UNREAD = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}
_LARGEST_TRIED = 1 << 14  # elements
_ON_LENGTHS: dict[Any, Callable[..., Any]] = {
    **{one: one for one in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)},
    operator.neg: operator.neg,
    torch.sym_max: max,
    torch.sym_min: min,
    torch.ops.aten.sym_size.int: lambda x, axis: x.shape[axis],
    torch.ops.aten.sym_numel.default: lambda x: x.size,
}


def example_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def is_length(node: fx.Node) -> bool:
    return node.target in _ON_LENGTHS and isinstance(example_of(node), int | torch.SymInt)


def translated(trace: Trace, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    given, named = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.target is operator.getitem:
        return given[0][given[1]]
    if is_length(node):
        return _ON_LENGTHS[node.target](*given)
    arguments, keywords = list(given), {}
    for parameter in node.target._schema.arguments[len(given) :]:
        value = named.get(parameter.name, parameter.default_value)
        if not parameter.kwarg_only:
            arguments.append(value)
        elif parameter.name not in _UNREAD:
            keywords[parameter.name] = value
    examples = tree_leaves(example_of(node))
    call = Call(trace, node, DTYPES[examples[0].dtype])
    made = TRANSLATIONS[str(node.target)](call, *arguments, **keywords)
    cast = partial(Tracer.astype, copy=False) if stays_wide(node) else rounded
    if isinstance(made, Tracer):
        return cast(made, call.dtype)
    return [cast(one, DTYPES[example.dtype]) for one, example in zip(made, examples)]


def _check(example: Any) -> None:
    if not isinstance(example, torch.Tensor):
        require(isinstance(example, int | torch.SymInt), "it takes or gives what is no tensor or length")
        require(hint(example) is not None, "a number depends on data")
        return
    require(example.device.type == "cpu", f"a tensor is on {example.device}")
    require(example.layout == torch.strided and not example.is_nested, "a tensor is not dense")
    require(example.dtype in DTYPES, f"fastnorm does not compute in {example.dtype}")
    require(not example._is_zerotensor(), "a tensor of zeros has no memory")
    require(not example.is_neg(), "a tensor is lazily negated")
    require(None not in map(hint, example.shape), "a length depends on data")


def _shape(example: torch.Tensor) -> tuple[int, ...]:
    return tuple(map(hint, example.shape))


def _try(node: fx.Node) -> None:
    """Translate it alone, at the lengths that Dynamo saw."""
    require(is_length(node) or str(node.target) in TRANSLATIONS, "fastnorm has no such operator")
    examples = tree_leaves(example_of(node))
    for example in (*examples, *map(example_of, node.all_input_nodes)):
        _check(example)
    trace, values = Trace(Graph(widens=True)), {}
    for source in node.all_input_nodes:
        example = example_of(source)
        is_tensor = isinstance(example, torch.Tensor)
        values[source] = (
            trace.input(placeholder(_shape(example), DTYPES[example.dtype])) if is_tensor else hint(example)
        )
    made = translated(trace, node, values)
    if isinstance(made, list):
        last = max((user.args[1] for user in node.users), default=0)
        require(last < len(made), f"its result {last} is used")
    if not is_length(node):
        for one, example in zip(made if isinstance(made, list) else [made], examples):
            require(one.shape == _shape(example), f"fastnorm's result would have shape {one.shape}")


def _is_ordinary(examples: Sequence[torch.Tensor]) -> bool:
    return len({one.dtype for one in examples}) == 1 and examples[0].is_floating_point()


def _stand_in(node: fx.Node) -> object:
    example = example_of(node)
    if not isinstance(example, torch.Tensor):
        return hint(example)
    make = torch.empty if example.is_floating_point() else torch.zeros
    return make(_shape(example), dtype=example.dtype, device="cpu")


def _try_in_pytorch(node: fx.Node) -> None:
    """Tracing lets through some dtypes and numbers that PyTorch's kernels refuse. They must raise as ever.

    Large operators on one float type are not tried, since that would take as long as an eager call.
    """
    examples = [
        one
        for one in tree_leaves(list(map(example_of, (node, *node.all_input_nodes))))
        if torch.is_tensor(one)
    ]
    if is_length(node) or node.target.is_view:
        return
    if _is_ordinary(examples) and max(math.prod(_shape(one)) for one in examples) > _LARGEST_TRIED:
        return
    with _disable_current_modes():
        arguments, keywords = fx.node.map_arg((node.args, node.kwargs), _stand_in)
        try:
            node.target(*arguments, **keywords)
        except RuntimeError as error:
            raise ValueError(f"PyTorch refuses it: {error}".splitlines()[0]) from error


def refusal(node: fx.Node) -> str | None:
    try:
        with np.errstate(all="ignore"):
            _try(node)
        _try_in_pytorch(node)
    except _REFUSALS as error:
        return str(error)
    return None
