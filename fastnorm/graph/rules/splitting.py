"""Splits convolutions that are quicker as several."""

from functools import reduce
from itertools import pairwise

import numpy as np

from fastnorm.arrays.lengths import is_free, nominal
from fastnorm.executor.signatures.base import POINT, Window
from fastnorm.graph.ir import Node
from fastnorm.graph.passes.patterns import op
from fastnorm.graph.passes.rewrite import Match, require, rule
from fastnorm.graph.rules.layers import require_affine
from fastnorm.launch.conv.winograd_parts import shortest_paying
from fastnorm.operators.base import Traced
from fastnorm.operators.convolutions import CONV
from fastnorm.operators.options import ConvOptions
from fastnorm.runtime.precision import effective

_FEW_OUTPUTS, _MANY_CHANNELS = 4, 16
# Narrower filters gain little from being split, or have Winograd's algorithm.
_WIDE, _WIDEST = 5, 16
# A group repays a step of its own from this many channels, and this many channels x outputs x pixels.
_WIDE_GROUP, _LARGE_GROUP = 24, 1 << 19
# If a larger share of the taps along an axis meets the image, Winograd's algorithm spares as much.
_MOST_LIVE_TAPS = 0.6
_GREAT_DILATION = 12
_conv = op(CONV).named("conv")


def _has_few_outputs(conv: Node[ConvOptions]) -> bool:
    return conv.options.geometry.outputs <= _FEW_OUTPUTS


@rule(_conv, when=_has_few_outputs)
def split_filter_columns(match: Match) -> Traced:
    """Very few outputs leave most of a vector empty, so each column of the filters gets outputs of its own.

    Before: conv(x, w), where w is [outputs, channels, height, width]
    After: the sum of the shifted parts of conv(x, v), where v is [width * outputs, channels, height, 1]
    """
    conv = match.node("conv", ConvOptions)
    (x, weight, bias, _), options = conv.inputs, conv.options
    (down, across), (below, after), channels, outputs, groups = geometry = options.geometry
    require(channels >= _MANY_CHANNELS, "there are few channels")
    require(_WIDE <= across.size <= _WIDEST, "the filters are narrow or very wide")
    require((groups, across.stride) == (1, 1) and not options.nhwc, "it is grouped, strided or channels-last")
    require_affine(conv)
    require(weight.data is not None, "the weights are not constants")
    require(match.root.dtype.itemsize >= 4, "the partial sums would be rounded to a half type")
    require(min(across.padding, after) >= 0, "the padding crops")
    filters = np.moveaxis(match.traced(weight), 3, 0).reshape(across.size * outputs, channels, down.size, 1)
    geometry = geometry._replace(
        windows=(down, POINT), padding_after=(below, 0), outputs=across.size * outputs
    )
    columns = match.apply(conv.operator, [x, filters, None, None], options._replace(geometry=geometry))
    padded, width = np.pad(columns, [(0, 0)] * 3 + [(across.padding, after)]), match.root.shape[3]
    parts = enumerate(np.split(padded, across.size, 1))
    total = reduce(np.add, (part[..., at * across.dilation :][..., :width] for at, part in parts))
    return total + match.traced(bias).astype(total.dtype)[:, None, None] if bias else total


def _has_groups(conv: Node[ConvOptions]) -> bool:
    return conv.options.geometry.groups != 1


@rule(_conv, when=_has_groups)
def split_groups(match: Match) -> Traced:
    """Winograd's algorithm takes no groups, so wide groups of 3x3 or long filters are convolved one by one.

    Before: conv(x, w, groups=n)
    After: concatenate([conv(part, filters) for part, filters in zip(split(x, n), split(w, n))])
    """
    conv = match.node("conv", ConvOptions)
    (x, weight, bias, residual), options = conv.inputs, conv.options
    windows, _, channels, outputs, groups = geometry = options.geometry
    channels, outputs, axis = channels // groups, outputs // groups, 3 if options.nhwc else 1
    require(min(channels, outputs) >= _WIDE_GROUP, "the groups are narrow")
    group = geometry._replace(channels=channels, outputs=outputs, groups=1)
    if shortest_paying(group) is None:
        require(
            all(window[:3] == (3, 1, 1) for window in windows), "the filters are small, and not plain 3x3"
        )
        work = channels * nominal(match.root.like.size) // groups
        require(work >= _LARGE_GROUP, "a group has too little work")
    require(weight.data is not None, "the weights are not constants")
    match.require_room(weight)
    require(
        options.algorithm == "auto" and effective(options.precision) != "high",
        "the algorithm is not ours to choose",
    )
    images, biases, residuals = (
        np.split(match.traced(value), groups, along) if value else [None] * groups
        for value, along in ((x, axis), (bias, 0), (residual, axis))
    )
    filters = [match.graph.made(part.copy()) for part in np.split(weight.constant, groups)]
    options = options._replace(geometry=group)
    inputs = zip(images, filters, biases, residuals)
    return np.concatenate([match.apply(conv.operator, part, options) for part in inputs], axis)


def _bands(window: Window, length: int, outputs: int) -> list[tuple[int, int, list[int]]]:
    """Return ranges of outputs, each with the taps that meet the image. There are none if too many do."""
    size, _, dilation, before = window
    if is_free(length, outputs, before):
        # The last comparison is a guard, so it is made only where the centre alone is likely to remain.
        is_centred = dilation >= _GREAT_DILATION and before == dilation and outputs == length
        return [(0, outputs, [1])] if is_centred and length <= dilation else []
    starts = (before - tap * dilation for tap in range(size))
    live = [range(max(start, 0), min(start + length, outputs)) for start in starts]
    if sum(map(len, live)) > _MOST_LIVE_TAPS * size * outputs:
        return []
    edges = sorted({0, outputs, *(end for reach in live if reach for end in (reach.start, reach.stop))})
    bands = [
        (start, stop, [tap for tap in range(size) if start in live[tap]]) for start, stop in pairwise(edges)
    ]
    return bands if all(taps for *_, taps in bands) else []


def _by_bands(match: Match, side: int) -> Traced:
    conv = match.node("conv", ConvOptions)
    (x, weight, bias, residual), options = conv.inputs, conv.options
    geometry, axis = options.geometry, side + (1 if options.nhwc else 2)
    size, stride, dilation, before = geometry.windows[side]
    require((size, stride, geometry.groups) == (3, 1, 1), "it is strided, grouped or not of three taps")
    require(options.algorithm != "winograd", "Winograd's algorithm was asked for")
    bands = _bands(geometry.windows[side], x.shape[axis], match.root.shape[axis])
    require(bands, "most taps meet the image")
    require(weight.data is not None, "the weights are not constants")
    match.require_room(weight, copies=2 * size)
    parts, leading = [], [slice(None)] * axis
    for start, stop, taps in bands:
        windows, after = list(geometry.windows), list(geometry.padding_after)
        windows[side] = POINT._replace(size=len(taps), dilation=dilation if taps[1:] else 1)
        after[side] = 0
        rows = slice(start - before + taps[0] * dilation, stop - before + taps[-1] * dilation)
        inputs = (
            match.traced(x)[(*leading, rows)],
            match.graph.made(weight.constant.take(taps, 2 + side)),
            bias,
            residual and match.traced(residual)[(*leading, slice(start, stop))],
        )
        band = geometry._replace(windows=tuple(windows), padding_after=tuple(after))
        parts.append(match.apply(conv.operator, inputs, options._replace(geometry=band)))
    return np.concatenate(parts, axis) if parts[1:] else parts[0]


@rule(_conv)
def split_dilated_rows(match: Match) -> Traced:
    """At a great dilation most taps meet only padding, so each band of rows gets just its own taps.

    Before: conv(x, w, dilation=d)
    After: concatenate([conv(x[:, :, rows], w[:, :, taps]) for each band], 2)
    """
    return _by_bands(match, 0)


@rule(_conv)
def split_dilated_columns(match: Match) -> Traced:
    """At a great dilation most taps meet only padding, so each band of columns gets just its own taps.

    Before: conv(x, w, dilation=d)
    After: concatenate([conv(x[..., columns], w[..., taps]) for each band], 3)
    """
    return _by_bands(match, 1)
