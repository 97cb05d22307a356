"""Writes a graph as a StableHLO module, in MLIR's generic syntax. Each operator says how it lowers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.broadcasting import unbroadcast
from fastnorm.graph.ir import Graph, Value
from fastnorm.operand.syntax import Operand
from fastnorm.operators.base import Operator, Options, Typed, like


def _tensor_type(array: Typed) -> str:
    dtype = array.dtype
    prefix = {"i": "i", "u": "ui", "f": "f", "V": "bf"}.get(dtype.kind)
    element = f"{prefix}{8 * dtype.itemsize}" if prefix else "i1"
    return f"tensor<{'x'.join([*map(str, array.shape), element])}>"


def _dense(array: np.ndarray) -> str:
    if array.dtype == bool:
        elements = str(array.tolist()).lower()
    else:
        elements = f'"0x{array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes().hex().upper()}"'
    return f"dense<{elements if array.size else ''}> : {_tensor_type(array)}"


def _attribute(value: object) -> str:
    if isinstance(value, tuple):
        return f"array<i64: {', '.join(map(str, value))}>" if value else "array<i64>"
    if isinstance(value, np.ndarray):
        return f"dense<{value.tolist()}> : {_tensor_type(value.astype(np.int64))}"
    if isinstance(value, float):
        return f"{np.format_float_scientific(np.float32(value), min_digits=6)} : f32"
    return value if isinstance(value, str) else f"{value} : i64"


class Hlo(Operand):
    """A value of the module whose body is `lines`. A constant's values are `known`."""

    __slots__ = ("_array", "_lines", "known", "name")
    _priority = 1

    def __init__(self, lines: list[str], name: str, array: np.ndarray) -> None:
        self._lines, self.name, self._array = lines, name, array
        self.known: np.ndarray | None = None

    def emit(
        self,
        instruction: str,
        results: Typed | tuple[Typed, ...],
        *operands: Hlo,
        body: str | None = None,
        **attributes: object,
    ) -> Any:
        """Add an instruction whose results are like `results`. `body` names the one that it reduces with."""
        name, likes = f"%{len(self._lines)}", results if isinstance(results, tuple) else (results,)
        text = f'"stablehlo.{instruction}"({", ".join(operand.name for operand in operands)})'
        if body:
            scalar = _tensor_type(operands[-1])
            step = f'%c = "stablehlo.{body}"(%a, %b) : ({scalar}, {scalar}) -> {scalar}'
            text += (
                f' ({{ ^bb0(%a: {scalar}, %b: {scalar}): {step} "stablehlo.return"(%c) : ({scalar}) -> () }})'
            )
        if attributes:
            text += f" {{{', '.join(f'{key} = {_attribute(value)}' for key, value in attributes.items())}}}"
        count = f":{len(likes)}" if len(likes) > 1 else ""
        self._lines.append(f"{name}{count} = {text} : ({_types(operands)}) -> ({_types(likes)})")
        made = tuple(
            Hlo(self._lines, f"{name}#{index}" if count else name, like(result))
            for index, result in enumerate(likes)
        )
        return made if count else made[0]

    def constant(self, number: ArrayLike) -> Hlo:
        return self._lift(np.array(number, self.dtype))

    def _lift(self, array: np.ndarray | Hlo) -> Hlo:
        if isinstance(array, Hlo):
            return array
        core = unbroadcast(array) if array.size else array
        lifted: Any = np.broadcast_to(self.emit("constant", core, value=_dense(core)), array.shape)
        lifted.known = array
        return lifted

    def _apply(
        self,
        operator: Operator[Options],
        inputs: Sequence[np.ndarray | Hlo | None],
        options: Options,
        prepared: object = None,
    ) -> Any:
        operands = [None if operand is None else self._lift(operand) for operand in inputs]
        if operator.expand:
            return operator.expand(options, *operands)
        if operator.lower is None:
            raise TypeError(f"stablehlo: {operator.name} has no StableHLO form")
        results = operator.infer(
            options, *[None if operand is None else operand._array for operand in operands]
        )
        return operator.lower(options, results, *operands)


def _types(values: Sequence[Typed]) -> str:
    return ", ".join(map(_tensor_type, values))


def module_text(graph: Graph) -> str:
    lines: list[str] = []
    writer = Hlo(lines, "", np.empty(0))
    made = {value: Hlo(lines, f"%arg{place}", value.like) for place, value in enumerate(graph.inputs)}
    parameters = ", ".join(f"{hlo.name}: {_tensor_type(hlo)}" for hlo in made.values())

    def lowered(value: Value) -> Hlo:
        if value not in made:
            made[value] = writer._lift(value.constant)
        return made[value]

    for node in graph.ordered():
        results = writer._apply(
            node.operator, [lowered(value) if value else None for value in node.inputs], node.options
        )
        made.update(zip(node.results, results if isinstance(results, tuple) else [results]))
    outputs = list(map(lowered, graph.outputs))
    lines.append(
        f"return {', '.join(hlo.name for hlo in outputs)} : {_types(outputs)}" if outputs else "return"
    )
    body = "".join(f"    {line}\n" for line in lines)
    head = f"func.func public @main({parameters}) -> ({_types(outputs)})"
    return f"module @fastnorm {{\n  {head} {{\n{body}  }}\n}}\n"
