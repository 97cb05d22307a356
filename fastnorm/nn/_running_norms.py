"""Batch and instance norms, which can keep running statistics."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
from numpy.typing import DTypeLike

from fastnorm import functional
from fastnorm.arrays.arguments import (
    COMPUTE_TYPES,
    epsilon,
    flag,
    integer,
    momentum_of,
)
from fastnorm.functional import update_running_stats
from fastnorm.nn._module import Fused, for_input
from fastnorm.nn._norms import ChannelNorm
from fastnorm.operators.base import Traced
from fastnorm.tensor.modes import when_known
from fastnorm.tensor.tensor import Tensor


class _RunningNorm(ChannelNorm):
    """A norm that can keep running statistics, and use them in evaluation mode."""

    running_mean: Any
    running_var: Any
    num_batches_tracked: Any
    unbiased_running_var = True

    def __init__(
        self,
        num_features: int,
        eps: float,
        momentum: float | None,
        affine: bool,
        tracks: bool,
        device: object,
        dtype: DTypeLike | None,
        bias: bool,
    ) -> None:
        name = type(self).__name__
        self.num_features = num_features = integer(name, "num_features", num_features, 1)
        dtype = self._make_affine(num_features, affine, bias, device, dtype)
        self.affine, self.eps = affine, epsilon(name, eps, zero_allowed=False)
        self.momentum = None if momentum is None else momentum_of(name, momentum)
        self.track_running_stats = flag(name, "track_running_stats", tracks)
        starts = (
            np.zeros(num_features, COMPUTE_TYPES[dtype]),
            np.ones(num_features, COMPUTE_TYPES[dtype]),
            np.array(0),
        )
        self.running_mean, self.running_var, self.num_batches_tracked = (
            Tensor(start) if tracks else None for start in starts
        )

    def _with_running_statistics(self, x: Traced, **activation: Unpack[Fused]) -> Traced:
        state = for_input(x, self.running_mean, self.running_var, self.weight, self.bias)
        return functional.batch_norm(x, *state, eps=self.eps, **activation)

    def _with_channels(self, x: object, axis: int, ranks: Sequence[int]) -> Traced:
        """As in PyTorch, a layer without state takes any number of channels."""
        stateless = self.weight is None and self.bias is None and self.running_mean is None
        return self._checked(x, {} if stateless else {axis: self.num_features}, ranks)

    def _require_spread(self, x: Traced, count: int) -> None:
        if count == 1:
            raise ValueError(
                f"{type(self).__name__}: statistics need more than one value a channel, not shape {x.shape}"
            )

    def _blend(self, momentum: float, count: int, mean: np.ndarray, var: np.ndarray) -> None:
        running = self.running_mean, self.running_var
        new = update_running_stats(
            running[0]._array,
            running[1]._array,
            mean,
            var,
            momentum=momentum,
            count=count if self.unbiased_running_var else None,
        )
        for tensor, array in zip(running, new):
            tensor._array = array


class _BatchNorm(_RunningNorm):
    _ranks: tuple[int, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: object = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
        unbiased_running_var: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias)
        self.unbiased_running_var = flag(type(self).__name__, "unbiased_running_var", unbiased_running_var)

    def _count_batch(self) -> float:
        """Return the batch's share in the running statistics."""
        counter = self.num_batches_tracked
        if counter is None:
            return self.momentum or 0.0
        counter._array = np.asarray(counter._array + 1)
        return 1 / counter._array.item() if self.momentum is None else self.momentum

    def _track(self, count: int, mean: np.ndarray, var: np.ndarray) -> None:
        momentum = self._count_batch()
        if count and self.running_mean is not None:
            self._blend(momentum, count, mean, var)

    def _normalized(self, given: object, **activation: Unpack[Fused]) -> Traced:
        x = self._with_channels(given, 1, self._ranks)
        if not self.training and self.running_mean is not None:
            return self._with_running_statistics(x, **activation)
        count, affine = x.size // max(x.shape[1], 1), for_input(x, self.weight, self.bias)
        self._require_spread(x, count)
        if count:
            output, mean, var = functional.batch_norm_train(x, *affine, eps=self.eps, **activation)
        else:
            # As in PyTorch, an empty batch is counted, but leaves the running statistics alone.
            zeros = np.zeros(x.shape[1])
            output = mean = var = functional.batch_norm(x, zeros, zeros, *affine, eps=self.eps)
        if self.training and self.track_running_stats:
            when_known(partial(self._track, count), mean, var)
        return output


class BatchNorm1d(_BatchNorm):
    """Applies batch norm to an input of shape (batch, channels) or (batch, channels, length).

    It takes the parameters of :class:`BatchNorm2d`.

    Examples
    --------
    >>> fn.nn.BatchNorm1d(4)(np.ones((8, 4), np.float32)).shape
    (8, 4)
    """

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Applies batch norm to images.

    In training mode it measures the batch, and updates its running statistics. Otherwise it uses those.

    Parameters
    ----------
    num_features : int
        The number of channels.
    eps : float
        What is added to the variance before its root is taken.
    momentum : float or None
        The share of each batch in the running statistics. With None, all batches count equally.
    affine, bias : bool
        Whether it learns a weight for each channel and, if so, a bias too.
    track_running_stats : bool
        Whether it keeps running statistics. Without them, it always measures its input.
    device, dtype : optional
        Where the weights lie and their type; see :ref:`layers`.
    unbiased_running_var : bool
        Whether the running variance follows the sample variance, as in PyTorch, and not the population's.

    Examples
    --------
    >>> norm = fn.nn.BatchNorm2d(1, momentum=0.5)
    >>> norm(np.float32([[[[1, 3]]]])).round(2)
    array([[[[-1.,  1.]]]], dtype=float32)
    >>> norm.running_mean
    Tensor([1.], dtype=float32)
    """

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Applies batch norm to volumes.

    It takes the parameters of :class:`BatchNorm2d`.

    Examples
    --------
    >>> fn.nn.BatchNorm3d(4)(np.ones((1, 4, 2, 3, 3), np.float32)).shape
    (1, 4, 2, 3, 3)
    """

    _ranks = (5,)


class _InstanceNorm(_RunningNorm):
    _ndim: int  # with the batch axis

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: object = None,
        dtype: DTypeLike | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias)

    def _normalized(self, given: object, **activation: Unpack[Fused]) -> Traced:
        name, ndim = type(self).__name__, self._ndim
        x = self._with_channels(given, 1 - ndim, (ndim - 1, ndim))
        if x.ndim < ndim:
            return self._normalized(x[None], **activation)[0]
        if x.shape[1] != self.num_features:
            message = f"{name}: x has {x.shape[1]} channels, but num_features is {self.num_features}"
            warnings.warn(message, stacklevel=4)
        if self.track_running_stats and not self.training:
            if self.running_mean is None:
                raise ValueError(f"{name}: track_running_stats is set, but there are no running statistics")
            return self._with_running_statistics(x, **activation)
        self._require_spread(x, count := math.prod(x.shape[2:]))
        output = functional.instance_norm(
            x, *for_input(x, self.weight, self.bias), eps=self.eps, **activation
        )
        # As in PyTorch, statistics that exist follow every measurement, even with tracking switched off.
        if self.running_mean is not None and len(x):
            blend = partial(self._blend, self.momentum or 0.0, count)
            wide, axes = x.astype(np.float64), tuple(range(2, ndim))
            when_known(blend, wide.mean((0, *axes)), wide.var(axes).mean(0))
        return output


class InstanceNorm1d(_InstanceNorm):
    """Applies :func:`~fastnorm.instance_norm` to signals.

    It takes the parameters of :class:`InstanceNorm2d`.

    Examples
    --------
    >>> fn.nn.InstanceNorm1d(1)(np.float32([[[1, 3]]])).round(2)
    array([[[-1.,  1.]]], dtype=float32)
    """

    _ndim = 3


class InstanceNorm2d(_InstanceNorm):
    """Applies :func:`~fastnorm.instance_norm` to images. By default it has no weights and no state.

    It takes the parameters of :class:`BatchNorm2d`, without `unbiased_running_var`.
    Only the parameter that differs is listed here.

    Parameters
    ----------
    momentum : float or None
        The share of each batch in the running statistics. With None, they never change.

    Examples
    --------
    >>> fn.nn.InstanceNorm2d(1)(np.float32([[[[1, 3]]]])).round(2)
    array([[[[-1.,  1.]]]], dtype=float32)
    """

    _ndim = 4


class InstanceNorm3d(_InstanceNorm):
    """Applies :func:`~fastnorm.instance_norm` to volumes.

    It takes the parameters of :class:`InstanceNorm2d`.

    Examples
    --------
    >>> fn.nn.InstanceNorm3d(4, affine=True)(np.ones((1, 4, 2, 3, 3), np.float32)).shape
    (1, 4, 2, 3, 3)
    """

    _ndim = 5
