"""Reads an ONNX file, and checks all that can be checked before its inputs are known."""

import graphlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

try:
    import onnx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fastnorm.onnx needs the onnx package: pip install onnx", name="onnx"
    ) from error
import onnx.inliner
from google.protobuf.message import DecodeError

# These fill the table.
from fastnorm.onnx import _attention, _einsum, _lstm, _math, _norms, _resize, _shapes, _windows  # noqa: F401
from fastnorm.onnx._table import TRANSLATIONS, require

Source = str | os.PathLike[str] | bytes | bytearray | memoryview
FIRST_OPSET = 11
_STANDARD = ("", "ai.onnx")


class Step(NamedTuple):
    operator: str
    name: str
    inputs: list[str]  # "" for one left out
    outputs: list[str]
    attributes: dict[str, Any]


class Input(NamedTuple):
    dtype: np.dtype | None
    shape: tuple[int | str, ...] | None  # with a name for each free length


class Contents(NamedTuple):
    opset: int
    inputs: dict[str, Input]
    outputs: list[str]
    weights: dict[str, np.ndarray]
    steps: list[Step]  # each after those that it reads from


def _parse(data: bytes) -> onnx.ModelProto:
    require(
        not data.startswith(b"version https://git-lfs"),
        "it is a Git LFS pointer, not the model; run git lfs pull",
    )
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = onnx.ModelProto()
    require(model.graph.output and model.opset_import, "it is truncated, damaged or not an ONNX model")
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def _array(tensor: onnx.TensorProto, folder: Path | None) -> np.ndarray:
    if not onnx.external_data_helper.uses_external_data(tensor):
        return onnx.numpy_helper.to_array(tensor)
    location = onnx.external_data_helper.ExternalDataInfo(tensor).location
    if folder is None:
        raise ValueError(
            f"its weights are in the external file {location!r}, so it must be loaded by its path"
        )
    path = folder / location
    require(
        Path(os.path.normpath(path)).is_relative_to(folder),
        f"its weights file {location!r} is outside the model's folder",
    )
    if not path.exists():
        raise FileNotFoundError(f"the model's weights file is missing: {path}")
    try:
        return onnx.numpy_helper.to_array(tensor, str(folder))
    except (ValueError, onnx.checker.ValidationError) as error:
        raise ValueError(
            f"its weights file {location!r} is truncated, damaged or not allowed: {error}"
        ) from None


def _attribute(attribute: onnx.AttributeProto, folder: Path | None) -> Any:
    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(decoded, value))
        if isinstance(value, onnx.TensorProto):
            return _array(value, folder)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return decoded(onnx.helper.get_attribute_value(attribute))


def _step(node: onnx.NodeProto, folder: Path | None) -> Step:
    outputs = list(node.output)
    while outputs and not outputs[-1]:
        outputs.pop()
    operator = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
    attributes = {one.name: _attribute(one, folder) for one in node.attribute}
    inputs = list(node.input)
    if operator == "If":
        require(len(inputs) == 1, f"If must have one input, not {len(inputs)}")
        for name, value in attributes.items():
            if isinstance(value, onnx.GraphProto):
                attributes[name] = _branch(value, folder)
                inputs += attributes[name].inputs
    return Step(operator, node.name or ", ".join(outputs), inputs, outputs, attributes)


def _graph(graph: onnx.GraphProto, opset: int, folder: Path | None) -> Contents:
    return Contents(
        opset,
        {value.name: _input(value) for value in graph.input},
        [value.name for value in graph.output],
        {tensor.name: _array(tensor, folder) for tensor in graph.initializer},
        [_step(node, folder) for node in graph.node],
    )


def _branch(graph: onnx.GraphProto, folder: Path | None) -> Contents:
    """Its inputs are the values that it reads from the graphs around it, whose opset it has."""
    branch = _graph(graph, 0, folder)
    made = {"", *branch.weights, *(name for step in branch.steps for name in step.outputs)}
    used = [*(name for step in branch.steps for name in step.inputs), *branch.outputs]
    branch = branch._replace(inputs={name: Input(None, None) for name in used if name not in made})
    return branch._replace(steps=_in_order(branch))


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute if node.op_type == "If" else ():
            yield from _graphs(attribute.g)


def _all_steps(contents: Contents) -> Iterator[Step]:
    for step in contents.steps:
        yield step
        for value in step.attributes.values():
            yield from _all_steps(value) if isinstance(value, Contents) else ()


def _input(value: onnx.ValueInfoProto) -> Input:
    tensor = value.type.tensor_type
    lengths = [
        one.dim_value if one.HasField("dim_value") and one.dim_value >= 0 else one.dim_param or "?"
        for one in tensor.shape.dim
    ]
    return Input(_shapes.element_type(tensor.elem_type), tuple(lengths) if tensor.HasField("shape") else None)


def _unsupported(model: onnx.ModelProto, contents: Contents) -> Iterator[str]:
    latest = onnx.defs.onnx_opset_version()
    if not FIRST_OPSET <= contents.opset <= latest:
        yield f"opset {contents.opset} (only {FIRST_OPSET} to {latest} are)"
    yield from (f"the type of input {name!r}" for name, one in contents.inputs.items() if one.dtype is None)
    for tensor in (tensor for graph in _graphs(model.graph) for tensor in graph.initializer):
        if _shapes.element_type(tensor.data_type) is None:
            yield f"weights of type {onnx.TensorProto.DataType.Name(tensor.data_type)}"
    yield from ["sparse weights"] * any(graph.sparse_initializer for graph in _graphs(model.graph))
    for step in _all_steps(contents):
        if step.operator not in TRANSLATIONS:
            yield f"operator {step.operator}"
        else:
            problems = TRANSLATIONS[step.operator].unsupported(step.attributes, len(step.outputs))
            yield from (f"{step.operator} {problem}" for problem in problems)


def _check_against_standard(model: onnx.ModelProto, opset: int) -> None:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, dict.fromkeys(_STANDARD, opset)
    for node in (node for graph in _graphs(model.graph) for node in graph.node):
        # The checker would look for a constant's file in the working directory, does not know the values
        # around a branch, and rejects this group norm.
        if node.op_type not in ("Constant", "If") and not (
            node.op_type == "GroupNormalization" and 18 <= opset < 21
        ):
            onnx.checker.check_node(node, context)


def _in_order(contents: Contents) -> list[Step]:
    steps, makers = contents.steps, dict.fromkeys(["", *contents.inputs, *contents.weights], -1)
    for number, step in enumerate(steps):
        for name in filter(None, step.outputs):
            require(name not in makers, f"the value {name!r} is made twice")
            makers[name] = number
    require(all(contents.outputs), "an output has no name")
    for name in (*contents.outputs, *(name for step in steps for name in step.inputs)):
        require(name in makers, f"nothing makes the value {name!r}")
    needs = {number: [makers[name] for name in step.inputs] for number, step in enumerate(steps)}
    # The file's own order, where it is valid, keeps fewer values alive at once.
    if all(maker < number for number, found in needs.items() for maker in found):
        return steps
    try:
        return [steps[number] for number in graphlib.TopologicalSorter(needs).static_order() if number >= 0]
    except graphlib.CycleError as error:
        raise ValueError(
            f"its graph has a cycle: {' -> '.join(steps[one].name for one in error.args[1])}"
        ) from None


def _contents(data: bytes, folder: Path | None) -> Contents:
    model = _parse(data)
    del data
    opset = next((one.version for one in model.opset_import if one.domain in _STANDARD), FIRST_OPSET)
    contents = _graph(model.graph, opset, folder)
    problems = list(dict.fromkeys(_unsupported(model, contents)))
    require(not problems, f"not supported: {'; '.join(problems)}")
    _check_against_standard(model, contents.opset)
    return contents._replace(steps=_in_order(contents))


def read(source: Source) -> Contents:
    path = None if isinstance(source, bytes | bytearray | memoryview) else Path(os.path.abspath(source))
    try:
        return _contents(path.read_bytes() if path else bytes(source), path and path.parent)  # type: ignore[arg-type]
    except (ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
        raise ValueError(f"cannot load {source if path else 'the model'!s}: {error}") from None
