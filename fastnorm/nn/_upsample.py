"""The upsampling layer."""

from typing import Any

from fastnorm import functional
from fastnorm.arrays.arguments import Shape, is_sequence
from fastnorm.launch.resize.axes import Scale, Size, ranks_of, resize_axes
from fastnorm.nn._module import Module, layer_input
from fastnorm.operand.hints import Array, Input


class Upsample(Module):
    """Applies :func:`~fastnorm.resize`, without antialiasing.

    Parameters
    ----------
    size : int or sequence of int, optional
        The new length of every spatial axis, or of each. Give either this or `scale_factor`.
    scale_factor : float or sequence of float, optional
        The factor for every spatial axis, or for each.
    mode : {"nearest", "linear", "bilinear", "bicubic", "trilinear"}
        How the new values are interpolated.
    align_corners : bool, optional
        Whether the centres of the corner pixels keep their places, and not their outer edges.
    recompute_scale_factor : bool, optional
        Whether `scale_factor` only sets the new size, and the coordinates then follow from that size.

    Examples
    --------
    >>> fn.nn.Upsample(scale_factor=2)(np.float32([[[1, 2]]]))
    array([[[1., 1., 2., 2.]]], dtype=float32)
    """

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
        # A trial on a made-up input refuses bad arguments now, and not at the first call.
        self._sizes((1024,) * (len(given) if is_sequence(given) and len(given) in ranks else ranks[0]))

    def _sizes(self, plane: Shape) -> list[int]:
        axes = resize_axes(
            "Upsample", plane, self.size, self.scale_factor, self.mode, self.align_corners or False
        )
        return [axis.size for axis in axes]

    def forward(self, x: Input[Array]) -> Array:
        size, scale = self.size, self.scale_factor
        if self.recompute_scale_factor:
            size, scale = self._sizes(layer_input("Upsample", "x", x).shape[2:]), None
        return functional.resize(
            x, size, scale=scale, mode=self.mode, align_corners=self.align_corners or False
        )
