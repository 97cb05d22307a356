"""Keeps weights that are quantized in blocks as narrow as their file has them.

A blocked DequantizeLinear before a MatMul becomes a MatMulNBits, and before a Gather a GatherBlockQuantized.
Any other 4-bit weight is widened to bytes, since no value of a plan is narrower.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.graph.translating import require
from fastnorm.onnx.ir import OnnxGraph, OnnxNode
from fastnorm.onnx.reader.nibbles import Nibbles, is_nibbles
from fastnorm.onnx.translations.contrib.block_weights import BLOCK_SIZES, GATHER, PRODUCT

_DEQUANTIZE = "DequantizeLinear"
# These give the same results from bytes.
_TAKE_BYTES = _DEQUANTIZE, "Cast"
# So many pairs of codes are repacked at a time, but of enough rows to fill cache lines when transposed.
_AT_ONCE, _FEWEST_ROWS = 1 << 16, 64


class _Matrix(NamedTuple):
    """A constant matrix, with a scale and a zero point for each block along one axis."""

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None
    axis: int
    block_size: int
    is_transposed: bool = False

    @property
    def bits(self) -> int:
        return 4 if is_nibbles(self.codes) else 8

    @property
    def depth(self) -> int:
        return self.codes.shape[self.axis]

    def has_blocks_along(self, axis: int) -> bool:
        return (self.axis == axis) != self.is_transposed


# What a graph and those around it know of their values, by name.
_Known = dict[str, np.ndarray | _Matrix]


def _matrix_of(node: OnnxNode, known: _Known) -> _Matrix | None:
    """Return the matrix that a node makes, if it makes one that the kernels take."""
    given, inputs = node.attributes, [known.get(name) for name in node.inputs if name]
    if node.operator == "Transpose" and inputs and isinstance(matrix := inputs[0], _Matrix):
        swaps = given.get("perm", [1, 0]) == [1, 0]
        return matrix._replace(is_transposed=not matrix.is_transposed) if swaps else None
    arrays = [array for array in inputs if isinstance(array, np.ndarray) and array.ndim == 2 and array.size]
    if node.operator != _DEQUANTIZE or not 2 <= len(arrays) == len(inputs) or given.get("output_dtype"):
        return None
    (codes, scales, *zeros), axis, size = arrays, given.get("axis", 1), given.get("block_size")
    if not (isinstance(axis, int) and -2 <= axis < 2 and isinstance(size, int) and size in BLOCK_SIZES):
        return None
    shape = tuple(-(-length // size) if at == axis % 2 else length for at, length in enumerate(codes.shape))
    fits = scales.shape == shape and all((zero.shape, zero.dtype) == (shape, codes.dtype) for zero in zeros)
    if fits and is_float(scales.dtype) and (is_nibbles(codes) or codes.dtype in (np.int8, np.uint8)):
        return _Matrix(codes, scales, zeros[0] if zeros else None, axis % 2, size)
    return None


def _as_standard(node: OnnxNode, known: _Known) -> list[OnnxNode]:
    """A GatherBlockQuantized of 4-bit tensors is a DequantizeLinear and a Gather."""
    data = known.get(node.inputs[0]) if node.operator == GATHER and len(node.inputs) > 2 else None
    if not (isinstance(data, np.ndarray) and is_nibbles(data) and node.outputs):
        return [node]
    (codes, indices, *parameters), given, table = node.inputs, node.attributes, f"{node.outputs[0]}\0table"
    require(given.get("bits", 4) == 4, f"{node.origin}: bits must be 4 for data of type {data.dtype}")
    blocks = {"axis": given.get("quantize_axis", 1), "block_size": given.get("block_size", 128)}
    along = {"axis": given.get("gather_axis", 0)}
    return [
        OnnxNode(_DEQUANTIZE, node.name, [codes, *parameters], [table], blocks, 21),
        OnnxNode("Gather", node.name, [table, indices], node.outputs, along, 21),
    ]


def _own_inputs(node: OnnxNode) -> list[str]:
    return node.inputs[: len(node.inputs) - sum(len(body.inputs) for body in node.subgraphs.values())]


class _Rewriter:
    def __init__(self, nibbles: Nibbles) -> None:
        self._nibbles = nibbles
        # A matrix that a product and a gather share is stored once.
        self._stored: dict[tuple[int, ...], list[np.ndarray]] = {}
        self._unfilled: dict[int, list[Callable[[], None]]] = defaultdict(list)  # by the id of the source

    def _fields(self, array: np.ndarray, matrix: _Matrix, multiple: int) -> np.ndarray:
        """Return room for unsigned codes, packed along the axis of the blocks and padded to a `multiple`."""
        depth, count = array.shape[matrix.axis], array.shape[1 - matrix.axis]
        packed = np.zeros((count, (depth + -depth % multiple) * matrix.bits // 8), np.uint8)
        self._unfilled[id(array)].append(partial(self._fill, packed, array, matrix))
        return packed

    def _fill(self, packed: np.ndarray, array: np.ndarray, matrix: _Matrix) -> None:
        step = 2 * max(_AT_ONCE // array.shape[1], _FEWEST_ROWS)
        for top in range(0, len(array), step):
            codes = np.moveaxis(self._nibbles.unsigned(array, top, top + step), matrix.axis, 1)
            if matrix.bits == 4:
                odd, codes = codes[:, 1::2], codes[:, ::2].copy("K")
                codes[:, : odd.shape[1]] |= odd * 16
            corner = packed[top:] if matrix.axis else packed[:, top * matrix.bits // 8 :]
            corner[: len(codes), : codes.shape[1]] = codes

    def fill(self) -> None:
        """Each source is let go once its copies are made, or else all weights would be held twice."""
        for key, fills in self._unfilled.items():
            for fill in fills:
                fill()
            self._nibbles.discard(key)

    def _arrays(self, matrix: _Matrix) -> list[np.ndarray]:
        """Return the codes, the scales and any zero points, as ONNX Runtime's operators have them."""
        codes, scales, zeros, axis, size, _ = matrix
        if (key := (id(codes), id(scales), id(zeros), axis, size)) not in self._stored:
            arrays = [self._fields(codes, matrix, size), np.ascontiguousarray(np.moveaxis(scales, axis, 1))]
            # Without zero points those operators take the middle code, which is zero only if it is signed.
            if zeros is None and codes.dtype.name.startswith("u"):
                zeros = np.zeros(scales.shape, np.uint8)
            self._stored[key] = arrays + (
                [] if zeros is None else [self._fields(zeros, matrix, 8 // matrix.bits)]
            )
        return self._stored[key]

    def _on_blocks(self, node: OnnxNode, known: _Known, weights: dict[str, np.ndarray]) -> OnnxNode:
        """Return a node that reads the blocks themselves, if there is one, and add its weights."""
        is_product = node.operator == "MatMul"
        if not ((is_product or node.operator == "Gather") and len(node.inputs) == 2 and node.outputs):
            return node
        other, name = node.inputs if is_product else node.inputs[::-1]
        if not (isinstance(matrix := known.get(name), _Matrix) and matrix.has_blocks_along(not is_product)):
            return node
        if not is_product and (node.attributes.get("axis", 0) != 0 or matrix.depth % matrix.block_size):
            return node
        added = {f"{node.outputs[0]}\0part {at}": array for at, array in enumerate(self._arrays(matrix))}
        weights |= added
        (codes, *parameters), given = added, {"bits": matrix.bits, "block_size": matrix.block_size}
        if not is_product:
            return OnnxNode(GATHER, node.name, [codes, other, *parameters], node.outputs, {**given})
        sizes = {"K": matrix.depth, "N": len(added[codes])}
        return OnnxNode(PRODUCT, node.name, [other, *added], node.outputs, {**given, **sizes})

    def _with_subgraphs(self, node: OnnxNode, known: _Known) -> OnnxNode:
        if not node.subgraphs:
            return node
        bodies = {name: self.graph(body, known) for name, body in node.subgraphs.items()}
        inputs = [*_own_inputs(node), *(name for body in bodies.values() for name in body.inputs)]
        return node._replace(inputs=inputs, attributes={**node.attributes, **bodies})

    def graph(self, graph: OnnxGraph, outer: _Known | None = None) -> OnnxGraph:
        known: _Known = {name: array for name, array in graph.weights.items() if name not in graph.inputs}
        known |= {name: outer[name] for name in graph.inputs if outer and name in outer}
        weights, nodes = dict(graph.weights), []
        for node in (part for whole in graph.nodes for part in _as_standard(whole, known)):
            if len(node.outputs) == 1 and (matrix := _matrix_of(node, known)):
                known[node.outputs[0]] = matrix
            nodes.append(self._with_subgraphs(self._on_blocks(node, known, weights), known))
        used, kept = set(graph.outputs), []
        for node in reversed(nodes):
            if not (node.outputs and node.outputs[0] in known and node.outputs[0] not in used):
                kept.append(node)
                used.update(node.inputs)
        for name in _needed_as_they_are(graph.outputs, kept):
            if isinstance(array := known.get(name), np.ndarray) and is_nibbles(array):
                raise ValueError(f"not supported: this use of {name!r}, of type {array.dtype.name.upper()}")
        return graph._replace(
            inputs={
                name: declared for name, declared in graph.inputs.items() if outer is None or name in used
            },
            weights={
                name: self._nibbles.widened(array)
                for name, array in weights.items()
                if name in used or name in graph.inputs
            },
            nodes=kept[::-1],
        )


def _needed_as_they_are(outputs: list[str], nodes: list[OnnxNode]) -> Iterator[str]:
    yield from outputs
    yield from (name for node in nodes if node.operator not in _TAKE_BYTES for name in _own_inputs(node))


def _has_blocks(graph: OnnxGraph) -> bool:
    return any(
        (node.operator == _DEQUANTIZE and node.attributes.get("block_size"))
        or (node.attributes and any(map(_has_blocks, node.subgraphs.values())))
        for node in graph.nodes
    )


def with_block_weights(graph: OnnxGraph, nibbles: Nibbles) -> OnnxGraph:
    if not (nibbles.packed or _has_blocks(graph)):
        return graph
    rewriter = _Rewriter(nibbles)
    graph = rewriter.graph(graph)
    rewriter.fill()
    return graph
