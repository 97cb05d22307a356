"""The windows and channels of a convolution. A signal is an image of one row."""

import math
from operator import attrgetter
from typing import NamedTuple

from fastnorm.arrays.arguments import Shape, Sizes, choice, integer, window_values
from fastnorm.arrays.lengths import same
from fastnorm.executor.signatures.base import POINT, Window
from fastnorm.executor.signatures.convolution import Windows
from fastnorm.launch.images import SPATIAL_NAMES

_SIZE = attrgetter("size")


def in_vectors(count: int) -> int:
    """Round up to whole vectors of the widest instruction set."""
    return count + -count % 16


def _crossed(lengths: Shape) -> str:
    return "x".join(map(str, lengths))


class Geometry(NamedTuple):
    windows: tuple[Window, ...]  # two or three
    padding_after: Shape
    channels: int
    outputs: int
    groups: int

    @property
    def ndim(self) -> int:
        return len(self.windows) + 2

    @property
    def sizes(self) -> Shape:
        return tuple(map(_SIZE, self.windows))

    @property
    def taps(self) -> int:
        return math.prod(map(_SIZE, self.windows))

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.channels == self.outputs

    @property
    def is_one_tap(self) -> bool:
        """Whether it is a linear layer over the pixels that its strides pick."""
        ends = zip(self.windows, self.padding_after)
        return self.groups == 1 and all(
            (window.size, window.padding, end) == (1, 0, 0) for window, end in ends
        )

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a linear layer over all the pixels."""
        return all(window.stride == 1 for window in self.windows) and self.is_one_tap

    @property
    def is_one_row(self) -> bool:
        """Whether the window has one row, so that each row of the image is filtered as a signal."""
        return self.windows[-2].size == 1

    def as_volume(self) -> Windows:
        """Return the windows as the kernels take them."""
        return Windows(*(POINT, *self.windows)[-3:])

    def output_shape(self, function: str, shape: Shape) -> Shape:
        if shape[1] != self.channels and not same(shape[1], self.channels):
            raise ValueError(f"{function}: x must have {self.channels} channels, not {shape[1]}")
        found = [shape[0], self.outputs]
        for length, (size, stride, dilation, before), after in zip(
            shape[2:], self.windows, self.padding_after
        ):
            found.append((length + before + after - (size - 1) * dilation - 1) // stride + 1)
            if found[-1] < 1 or length < 1:
                sizes, _, dilations, _ = zip(*self.windows)
                raise ValueError(
                    f"{function}: x's {'plane' if len(sizes) == 2 else 'volume'} of {_crossed(shape[2:])} "
                    f"must, with its padding, hold the {_crossed(sizes)} filter at dilation {dilations}"
                )
        return tuple(found)

    def spread_to(self, function: str, shape: Shape) -> Shape:
        """The spatial lengths that the transposed convolution makes of x's."""
        if not same(shape[1], self.outputs):
            raise ValueError(f"{function}: x must have {self.outputs} channels, not {shape[1]}")
        lengths = tuple(
            (length - 1) * stride + (size - 1) * dilation + 1 - before - after
            for length, (size, stride, dilation, before), after in zip(
                shape[2:], self.windows, self.padding_after
            )
        )
        if any(length < 1 for length in (*lengths, *shape[2:])):
            raise ValueError(f"{function}: the padding leaves no output of x's lengths {_crossed(shape[2:])}")
        return lengths


def geometry_of(
    function: str,
    weight_shape: Shape,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    rank: int = 2,
    output_padding: Sizes | None = None,
) -> Geometry:
    """With an `output_padding` the weights are a transposed convolution's, and this describes its adjoint."""
    sides = ("out", "in") if output_padding is None else ("in", "out")
    if len(weight_shape) != rank + 2 or 0 in weight_shape:
        raise ValueError(
            f"{function}: weight must have the {rank + 2} axes ({', '.join(sides)} / groups, "
            f"{SPATIAL_NAMES[rank]}), none empty, not shape {weight_shape}"
        )
    outputs, group_channels, *sizes = map(int, weight_shape)
    strides = window_values(function, "stride", stride, 1, rank)
    dilations = window_values(function, "dilation", dilation, 1, rank)
    groups = integer(function, "groups", groups, 1)
    if outputs % groups:
        raise ValueError(
            f"{function}: groups must divide the {outputs} {sides[0]}put channels, not be {groups}"
        )
    if not isinstance(padding, str) or output_padding is not None:
        totals = [2 * side for side in window_values(function, "padding", padding, 0, rank)]
    elif choice(function, "padding", padding, ("same", "valid")):
        totals = [0] * rank
    elif max(strides) == 1:
        totals = [(size - 1) * step for size, step in zip(sizes, dilations)]
    else:
        raise ValueError(f"{function}: padding 'same' needs stride 1, not {stride}")
    windows = tuple(map(Window, sizes, strides, dilations, [total // 2 for total in totals]))
    after = [total - total // 2 for total in totals]
    if output_padding is not None:
        extras = window_values(function, "output_padding", output_padding, 0, rank)
        if any(extra >= max(steps) for extra, *steps in zip(extras, strides, dilations)):
            raise ValueError(
                f"{function}: output_padding must be below stride or dilation, not {output_padding}"
            )
        after = [end - extra for end, extra in zip(after, extras)]
    if rank == 1:
        windows, after = (POINT, *windows), [0, *after]
    return Geometry(windows, tuple(after), group_channels * groups, outputs, groups)
