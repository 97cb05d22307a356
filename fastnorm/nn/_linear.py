"""Layers that are one matrix."""

from typing import cast

from numpy.typing import DTypeLike

from fastnorm import _imports
from fastnorm.arrays.arguments import flag, integer
from fastnorm.functional.inputs import operand
from fastnorm.functional.layers import checked_linear
from fastnorm.nn._module import Module, for_input, learning_input
from fastnorm.nn._parameters import parameter_type, uniform
from fastnorm.operand.hints import Array, Input
from fastnorm.operand.syntax import apply
from fastnorm.operators.layers import EMBEDDING
from fastnorm.operators.options import EmbeddingOptions
from fastnorm.tensor.modes import modes
from fastnorm.tensor.tensor import Tensor


class Linear(Module):
    """Returns ``x @ weight.T + bias``, in the dtype of `x`.

    Parameters
    ----------
    in_features, out_features : int
        The length of the last axis in the input and in the result.
    bias : bool
        Whether it learns a bias.
    device, dtype : optional
        Where the weights lie and their type; see :ref:`layers`.

    Examples
    --------
    >>> fn.nn.Linear(4, 2)(np.ones((3, 4), np.float32)).shape
    (3, 2)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features = integer("Linear", "in_features", in_features, 1)
        self.out_features = integer("Linear", "out_features", out_features, 1)
        dtype = parameter_type("Linear", device, dtype)
        self.weight = uniform((out_features, in_features), in_features, dtype)
        self.bias = uniform(out_features, in_features, dtype) if flag("Linear", "bias", bias) else None

    def forward(self, x: Input[Array]) -> Array:
        given = learning_input(self, x)
        return cast(Array, checked_linear("Linear", given, *for_input(given, self.weight, self.bias)))


class Embedding(Module):
    """Returns a row of `weight` for each integer.

    In training mode it gives a Tensor even for plain ids, unless no gradient is being recorded.

    Parameters
    ----------
    num_embeddings, embedding_dim : int
        The number of rows, and the length of each.
    padding_idx : int, optional
        A row that starts as zeros and never learns.
    max_norm, norm_type, scale_grad_by_freq, sparse : optional
        They are not supported, so leave them at their defaults.
    device, dtype : optional
        Where the weights lie and their type; see :ref:`layers`.

    Examples
    --------
    >>> fn.nn.Embedding(10, 4).eval()([[1, 2, 9]]).shape
    (1, 3, 4)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        name = "Embedding"
        self.num_embeddings = rows = integer(name, "num_embeddings", num_embeddings, 1)
        self.embedding_dim = integer(name, "embedding_dim", embedding_dim, 1)
        if max_norm is not None or scale_grad_by_freq or sparse:
            raise ValueError(f"{name}: max_norm, scale_grad_by_freq and sparse are not supported")
        dtype, self.padding_idx = parameter_type(name, device, dtype), None
        table = _imports.load("numpy.random").standard_normal((rows, embedding_dim)).astype(dtype)
        if padding_idx is not None:
            self.padding_idx = integer(name, "padding_idx", padding_idx, -rows, rows - 1) % rows
            table[self.padding_idx] = 0
        self.weight = Tensor(table, requires_grad=True)

    def _records_from_arrays(self) -> bool:
        # Ids have no gradient of their own, so nobody thinks of making them a Tensor.
        return self.training and self.weight.requires_grad

    def forward(self, x: Input[Array]) -> Array:
        ids = operand("Embedding", "x", x)
        if ids.dtype.kind not in "iu":
            raise TypeError(f"Embedding: x must hold integers, not {ids.dtype}")
        options = EmbeddingOptions(self.padding_idx)
        if modes.recording and self._records_from_arrays():
            return apply(EMBEDDING, self.weight, ids, options=options)
        given = learning_input(self, ids)
        return apply(EMBEDDING, *for_input(given, self.weight), given, options=options)
