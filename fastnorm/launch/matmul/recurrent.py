"""LSTM and GRU layers in float32, with gates in ONNX's order. Callers have checked shapes and lengths."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue
from fastnorm.executor.signatures.recurrent import RecurrentCall, RecurrentKernels
from fastnorm.launch.elementwise.copies import contiguous, copy
from fastnorm.launch.matmul.packing import constant_panels


class PackedCells(NamedTuple):
    """`weights` go by direction, block of units, term, gate and lane. The first term is the bias."""

    module: RecurrentKernels
    weights: np.ndarray

    def unpacker(self) -> None:
        return None


def pack_cells(_: Array, recurrence: np.ndarray, bias: np.ndarray, **__: object) -> PackedCells:
    module, (directions, rows, size) = kernels.recurrent[FLOAT32], recurrence.shape
    terms = np.concatenate([bias[..., None], recurrence], -1).reshape(
        directions, rows // size, size, size + 1
    )
    terms = np.pad(terms, [(0, 0), (0, 0), (0, -size % module.lanes), (0, 0)])
    blocks = terms.reshape(*terms.shape[:2], -1, module.lanes, size + 1).transpose(0, 2, 4, 1, 3)
    packed = constant_panels(blocks.size, 1, FLOAT32)
    packed.reshape(blocks.shape)[...] = blocks
    return PackedCells(module, packed)


def cells(
    queue: Queue,
    projected: Array,
    _recurrence: Array,
    _bias: Array,
    lengths: Array | None,
    hidden: Array,
    cell: Array | None = None,
    *,
    reverses: bool,
    prepared: PackedCells,
    out: Sequence[Array],
) -> None:
    """`projected` and the first result go by time, direction and row; the states by direction and row.

    The results are the outputs and the final states, all with a dense last axis.
    """
    if cell is not None:
        copy(queue, out[2], cell)
    if projected.strides[-1] != projected.itemsize:
        projected = contiguous(queue, projected, FLOAT32)
    call = RecurrentCall(
        outputs=out[0],
        final_hidden=out[1],
        cells=None if cell is None else out[2],
        projected_inputs=projected,
        initial_hidden=contiguous(queue, hidden, FLOAT32),
        packed_weights=prepared.weights,
        lengths=lengths,
        reverses=reverses,
    )
    queue.launch(prepared.module.cells, call)
