"""Marks the nodes of an ATen graph that decide a length or an index. See fastnorm.graph.passes.deciding."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import fx

from fastnorm.graph.passes.deciding import Role, deciding_values
from fastnorm.torch._captured import is_view
from fastnorm.torch._tensors import example_of

_aten = torch.ops.aten
_CASTS = {_aten._to_copy, _aten.copy, _aten.copy_, torch.sym_int, math.floor, math.ceil, math.trunc, round}
_ROUNDINGS = {_aten.floor, _aten.ceil, _aten.round, _aten.trunc, _aten.floor_divide}
_ORDERINGS = {_aten.lt, _aten.le, _aten.gt, _aten.ge}
_CARRIERS = {_aten.sum, _aten.cumsum, _aten.max, _aten.min, _aten.amax, _aten.amin, _aten.cat, _aten.stack}
_CARRIERS |= {_aten._unsafe_view, _aten.slice_scatter, _aten.select_scatter, *_CASTS}
_OF_NUMBERS = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
_MARK = "fastnorm_decides"


def _operator(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", node.target)


def _dtype(node: fx.Node) -> torch.dtype:
    """A tuple counts as floats, which leads the search on to its sources."""
    example = example_of(node)
    return (
        example.dtype if isinstance(example, torch.Tensor) else _OF_NUMBERS.get(type(example), torch.float32)
    )


def _is_integer(node: fx.Node) -> bool:
    return not (_dtype(node).is_floating_point or _dtype(node).is_complex or _dtype(node) == torch.bool)


def _carries(node: fx.Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or is_view(node) or _operator(node) in _CARRIERS


def _origin(value: fx.Node) -> tuple[Role, Sequence[fx.Node]]:
    if value.op != "call_function" or _dtype(value) == torch.bool:
        return Role.SELECTS, ()
    node = value.all_input_nodes[0] if value.target is operator.getitem else value
    if _is_integer(value) and any(_dtype(source).is_floating_point for source in node.all_input_nodes):
        if _operator(node) not in _CASTS:
            return Role.SELECTS, ()
        return Role.ROUNDS if _dtype(value).itemsize >= 4 else Role.COMPUTES, value.all_input_nodes
    if _operator(node) in _ROUNDINGS or node.kwargs.get("rounding_mode"):
        return Role.ROUNDS, value.all_input_nodes
    return Role.CARRIES if _carries(node) else Role.COMPUTES, value.all_input_nodes


def mark_deciding(graph: fx.Graph) -> None:
    lengths, candidates = [], []
    for node in graph.nodes:
        if node.op == "output" or _operator(node) in _ORDERINGS or node.target is _aten.copy_.default:
            candidates += node.all_input_nodes
        else:
            integers = filter(_is_integer, node.all_input_nodes)
            # Views and elementwise operators take lengths only as plain numbers.
            lengths += [
                source
                for source in integers
                if not torch.is_tensor(example_of(source))
                or (not _carries(node) and _dtype(source).itemsize >= 4)
            ]
    for node in deciding_values(_origin, lengths, candidates):
        node.meta[_MARK] = True


def decides(node: fx.Node) -> bool:
    return _MARK in node.meta
