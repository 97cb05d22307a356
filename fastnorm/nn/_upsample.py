"""The upsampling layer."""

from typing import Any

import numpy as np

from fastnorm import functional
from fastnorm.arrays.arguments import Pair
from fastnorm.jobs.resize import Scale, stretches
from fastnorm.nn._module import Module


class Upsample(Module):
    """:func:`~fastnorm.resize`, in mode ``"nearest"`` or ``"bilinear"``."""

    def __init__(
        self,
        size: int | Pair | None = None,
        scale_factor: Scale | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor
        self._sizes((1024, 1024))

    def _sizes(self, plane: tuple[int, ...]) -> Pair:
        down, across = stretches(
            "Upsample", plane, self.size, self.scale_factor, self.mode, self.align_corners or False
        )
        return down.size, across.size

    def forward(self, x: Any) -> Any:
        size, scale = (
            (self._sizes(np.shape(x)[2:]), None)
            if self.recompute_scale_factor
            else (self.size, self.scale_factor)
        )
        return functional.resize(
            x, size, scale=scale, mode=self.mode, align_corners=self.align_corners or False
        )
