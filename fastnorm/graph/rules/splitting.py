"""Convolutions that are quicker as several."""

from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from fastnorm.arrays.lengths import is_free, nominal
from fastnorm.executor.signatures.base import Window
from fastnorm.graph.ir import Node
from fastnorm.graph.passes.patterns import op
from fastnorm.graph.passes.rewrite import Match, Rule
from fastnorm.launch.conv.geometry import POINT
from fastnorm.operators.convolutions import CONV
from fastnorm.operators.options import ConvOptions
from fastnorm.runtime.precision import effective

_FEW_OUTPUTS, _MANY_CHANNELS = 4, 16
# Of filters. Narrower ones gain little, or have Winograd's algorithm.
_WIDE, _WIDEST = 5, 16
# Of a group that repays a step of its own: the channels, and those times its outputs and pixels.
_WIDE_GROUP, _LARGE_GROUP = 24, 1 << 19
# Of the taps along an axis, those that meet the image. With more, Winograd's algorithm spares as much.
_MOST_LIVE_TAPS = 0.6
_GREAT_DILATION = 12


def _columns_as_outputs(match: Match) -> Any:
    """So few outputs leave most of a vector empty. Each column of the filters gets outputs of its own."""
    conv = match.node("conv", ConvOptions)
    (x, weight, bias, residual), options = conv.inputs, conv.options
    (down, across), (below, after), channels, outputs, groups = geometry = options.geometry
    if outputs > _FEW_OUTPUTS or channels < _MANY_CHANNELS or not _WIDE <= across.size <= _WIDEST:
        return None
    if (groups, across.stride) != (1, 1) or residual or options.nhwc or options.activation:
        return None
    if weight.data is None or match.root.dtype.itemsize < 4 or min(across.padding, after) < 0:
        return None
    filters = np.moveaxis(match.traced(weight), 3, 0).reshape(across.size * outputs, channels, down.size, 1)
    geometry = geometry._replace(
        windows=(down, POINT), padding_after=(below, 0), outputs=across.size * outputs
    )
    columns = match.apply(conv.operator, [x, filters, None, None], options._replace(geometry=geometry))
    padded, width = np.pad(columns, [(0, 0)] * 3 + [(across.padding, after)]), match.root.shape[3]
    parts = enumerate(np.split(padded, across.size, 1))
    total = reduce(np.add, (part[..., at * across.dilation :][..., :width] for at, part in parts))
    return total + match.traced(bias).astype(total.dtype)[:, None, None] if bias else total


def _has_room(match: Match, conv: Node, copies: int) -> bool:
    """For so many copies of its weights, which must be constants."""
    return conv.input("weight").data is not None and match.has_room(conv.input("weight"), copies=copies)


def _by_groups(match: Match) -> Any:
    """Winograd's algorithm takes no groups."""
    conv = match.node("conv", ConvOptions)
    options, graph = conv.options, match.trace.graph
    windows, _, channels, outputs, groups = geometry = options.geometry
    channels, outputs = channels // groups, outputs // groups
    if groups == 1 or min(channels, outputs) < _WIDE_GROUP or any(one[:3] != (3, 1, 1) for one in windows):
        return None
    if channels * nominal(match.root.like.size) // groups < _LARGE_GROUP or not _has_room(match, conv, 2):
        return None
    if options.algorithm != "auto" or effective(options.precision) == "high":
        return None
    (x, weight, bias, residual), axis = conv.inputs, 3 if options.nhwc else 1
    x, bias, residual = (
        np.split(match.traced(one), groups, along) if one else [None] * groups
        for one, along in ((x, axis), (bias, 0), (residual, axis))
    )
    filters = [graph.made(one.copy()) for one in np.split(weight.data, groups)]
    options = options._replace(geometry=geometry._replace(channels=channels, outputs=outputs, groups=1))
    return np.concatenate(
        [match.apply(conv.operator, one, options) for one in zip(x, filters, bias, residual)], axis
    )


def _bands(window: Window, length: Any, outputs: Any) -> list[tuple[Any, Any, list[int]]]:
    """Ranges of outputs, each with the taps that meet the image. There are none if too many do."""
    size, _, dilation, before = window
    if is_free(length, outputs, before):
        # The last comparison is a guard, so it is made only where the centre alone is likely to remain.
        is_centred = dilation >= _GREAT_DILATION and before == dilation and outputs == length
        return [(0, outputs, [1])] if is_centred and length <= dilation else []
    starts = (before - tap * dilation for tap in range(size))
    live = [range(max(start, 0), min(start + length, outputs)) for start in starts]
    if sum(map(len, live)) > _MOST_LIVE_TAPS * size * outputs:
        return []
    edges = sorted({0, outputs, *(end for one in live if one for end in (one.start, one.stop))})
    bands = [
        (start, stop, [tap for tap in range(size) if start in live[tap]]) for start, stop in pairwise(edges)
    ]
    return bands if all(taps for *_, taps in bands) else []


def _by_bands(match: Match, side: int) -> Any:
    """At a great dilation most taps meet only padding. Each band of outputs gets just its own taps."""
    conv = match.node("conv", ConvOptions)
    (x, weight, bias, residual), options = conv.inputs, conv.options
    geometry, axis = options.geometry, side + (1 if options.nhwc else 2)
    size, stride, dilation, before = geometry.windows[side]
    if (size, stride, geometry.groups) != (3, 1, 1) or options.algorithm == "winograd":
        return None
    bands = _bands(geometry.windows[side], x.shape[axis], match.root.shape[axis])
    if not bands or not _has_room(match, conv, 2 * size):
        return None
    parts, leading = [], [slice(None)] * axis
    for start, stop, taps in bands:
        windows, after = list(geometry.windows), list(geometry.padding_after)
        windows[side] = POINT._replace(size=len(taps), dilation=dilation if taps[1:] else 1)
        after[side] = 0
        rows = slice(start - before + taps[0] * dilation, stop - before + taps[-1] * dilation)
        inputs = (
            match.traced(x)[(*leading, rows)],
            match.trace.graph.made(weight.data.take(taps, 2 + side)),
            bias,
            residual and match.traced(residual)[(*leading, slice(start, stop))],
        )
        band = geometry._replace(windows=tuple(windows), padding_after=tuple(after))
        parts.append(match.apply(conv.operator, inputs, options._replace(geometry=band)))
    return np.concatenate(parts, axis) if parts[1:] else parts[0]


_conv = op(CONV).named("conv")
COLUMN_RULES = [Rule(_conv, _columns_as_outputs)]
# Once each has taken in what follows it.
RULES = [Rule(_conv, _by_groups), *(Rule(_conv, partial(_by_bands, side=side)) for side in (0, 1))]
