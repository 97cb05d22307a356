"""The upsampling layer."""

from typing import Any

from fastnorm import functional
from fastnorm.arrays.arguments import Shape, is_sequence
from fastnorm.launch.resize.axes import Scale, Size, ranks_of, resize_axes
from fastnorm.nn._module import Module, layer_input
from fastnorm.operand.hints import Array, Input


class Upsample(Module):
    """Applies :func:`~fastnorm.resize`, without antialiasing."""

    def __init__(
        self,
        size: Size | None = None,
        scale_factor: Scale | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor
        ranks = ranks_of("Upsample", mode)
        given: Any = scale_factor if size is None else size
        self._sizes((1024,) * (len(given) if is_sequence(given) and len(given) in ranks else ranks[0]))

    def _sizes(self, plane: Shape) -> list[int]:
        axes = resize_axes(
            "Upsample", plane, self.size, self.scale_factor, self.mode, self.align_corners or False
        )
        return [axis.size for axis in axes]

    def forward(self, x: Input[Array]) -> Array:
        size, scale = (
            (self._sizes(layer_input("Upsample", "x", x).shape[2:]), None)
            if self.recompute_scale_factor
            else (self.size, self.scale_factor)
        )
        return functional.resize(
            x, size, scale=scale, mode=self.mode, align_corners=self.align_corners or False
        )
