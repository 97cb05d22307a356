"""What all normalization layers share, and those that keep no statistics."""

from collections.abc import Sequence
from typing import Unpack, cast

import numpy as np
from numpy.typing import DTypeLike

from fastnorm import functional
from fastnorm.arrays.arguments import (
    COMPUTE_TYPES,
    Shape,
    epsilon,
    flag,
    float_type,
    integer,
)
from fastnorm.nn._module import Fused, Module, float_input, for_input, learning_input
from fastnorm.nn._parameters import filled, parameter_type
from fastnorm.operand.hints import Array, Input
from fastnorm.operators.base import Traced
from fastnorm.tensor.tensor import Tensor


class _Norm(Module):
    weight: Tensor | None
    bias: Tensor | None

    def _make_affine(
        self, shape: Shape | int, weight: bool, bias: bool, device: object, dtype: DTypeLike | None
    ) -> np.dtype:
        name = type(self).__name__
        dtype, weight = parameter_type(name, device, dtype), flag(name, "affine", weight)
        self.weight, self.bias = (
            filled(shape, 1, dtype, weight),
            filled(shape, 0, dtype, weight and flag(name, "bias", bias)),
        )
        return dtype

    def _checked(self, given: object, lengths: dict[int, int], ranks: Sequence[int] = ()) -> Traced:
        name = type(self).__name__
        x = float_input(name, learning_input(self, given))
        if ranks and x.ndim not in ranks:
            raise ValueError(f"{name}: x must have {' or '.join(map(str, ranks))} axes, not shape {x.shape}")
        for axis, length in lengths.items():
            if not -x.ndim <= axis < x.ndim or x.shape[axis] != length:
                raise ValueError(f"{name}: x must have length {length} on axis {axis}, not shape {x.shape}")
        return x


class ChannelNorm(_Norm):
    """A norm whose kernel can apply the activation that follows it."""

    def _normalized(self, given: object, **activation: Unpack[Fused]) -> Traced:
        raise NotImplementedError

    def forward(self, x: Input[Array]) -> Array:
        return cast(Array, self._normalized(x))

    _original_forward = forward


class GroupNorm(ChannelNorm):
    """Applies :func:`~fastnorm.group_norm` with its own weights.

    Parameters
    ----------
    num_groups, num_channels : int
        The number of groups, and the number of channels, which it must divide.
    eps : float
        What is added to the variance before its root is taken.
    affine, bias : bool
        Whether it learns a weight for each channel and, if so, a bias too.
    device, dtype : optional
        Where the weights lie and their type; see :ref:`layers`.

    Examples
    --------
    >>> fn.nn.GroupNorm(2, 4)(np.float32([[1, 3, 10, 30]])).round(2)
    array([[-1.,  1., -1.,  1.]], dtype=float32)
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: object = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_groups = integer("GroupNorm", "num_groups", num_groups, 1)
        self.num_channels = integer("GroupNorm", "num_channels", num_channels, 1)
        if num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: num_groups must divide the {num_channels} channels, not be {num_groups}"
            )
        self.eps, self.affine = epsilon("GroupNorm", eps), affine
        self._make_affine(num_channels, affine, bias, device, dtype)

    def _normalized(self, given: object, **activation: Unpack[Fused]) -> Traced:
        x = self._checked(given, {} if self.weight is None else {1: self.num_channels})
        affine = for_input(x, self.weight, self.bias)
        return functional.group_norm(x, self.num_groups, *affine, eps=self.eps, **activation)


class _TrailingNorm(_Norm):
    def _set_shape(
        self,
        normalized_shape: int | Sequence[int],
        affine: bool,
        bias: bool,
        device: object,
        dtype: DTypeLike | None,
    ) -> None:
        name = type(self).__name__
        lengths = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        self.normalized_shape = tuple(integer(name, "normalized_shape", length, 1) for length in lengths)
        if not lengths:
            raise ValueError(
                f"{name}: normalized_shape must have at least one axis, not be {normalized_shape}"
            )
        self.elementwise_affine = affine
        self._make_affine(self.normalized_shape, affine, bias, device, dtype)

    def _with_axes(self, x: object) -> tuple[Traced, int | tuple[int, ...]]:
        lengths = dict(enumerate(self.normalized_shape, -len(self.normalized_shape)))
        return self._checked(x, lengths), -1 if len(lengths) == 1 else tuple(lengths)


class LayerNorm(_TrailingNorm):
    """Applies :func:`~fastnorm.layer_norm` with its own weights.

    Parameters
    ----------
    normalized_shape : int or sequence of int
        The lengths of the last axes, over which it normalizes.
    eps : float
        What is added to the variance before its root is taken.
    elementwise_affine, bias : bool
        Whether it learns a weight of that shape and, if so, a bias too.
    device, dtype : optional
        Where the weights lie and their type; see :ref:`layers`.

    Examples
    --------
    >>> fn.nn.LayerNorm(2)(np.float32([[1, 3]])).round(2)
    array([[-1.,  1.]], dtype=float32)
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.eps = epsilon("LayerNorm", eps)
        self._set_shape(normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, x: Input[Array]) -> Array:
        values, axis = self._with_axes(x)
        return functional.layer_norm(
            values, *for_input(values, self.weight, self.bias), axis=axis, eps=self.eps
        )


class RMSNorm(_TrailingNorm):
    """Applies :func:`~fastnorm.rms_norm` with its own weights.

    It takes the parameters of :class:`LayerNorm`, without `bias`.
    Only the parameter that differs is listed here.

    Parameters
    ----------
    eps : float, optional
        What is added to the mean square. It defaults to the machine epsilon of the type that is computed in.

    Examples
    --------
    >>> fn.nn.RMSNorm(2)(np.float32([[1, 7]])).round(2)
    array([[0.2, 1.4]], dtype=float32)
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.eps = None if eps is None else epsilon("RMSNorm", eps)
        self._set_shape(normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, x: Input[Array]) -> Array:
        values, axis = self._with_axes(x)
        eps = float(np.finfo(COMPUTE_TYPES[float_type(values.dtype)]).eps) if self.eps is None else self.eps
        return functional.rms_norm(values, *for_input(values, self.weight), axis=axis, eps=eps)
