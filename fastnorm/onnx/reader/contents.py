"""Reads an ONNX file, and checks all that can be checked before its inputs are known."""

import graphlib
import io
import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

try:
    import onnx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "fastnorm.onnx needs the onnx package: pip install onnx", name="onnx"
    ) from error
from google.protobuf.message import DecodeError

from fastnorm.arrays.arguments import is_real
from fastnorm.onnx.reader.appends import with_appends_stacked
from fastnorm.onnx.reader.functions import TENSOR, Body, Node, inlined, standard_opset
from fastnorm.onnx.reader.overrides import Overrides, apply_overrides
from fastnorm.onnx.reader.weights import Tensors
from fastnorm.onnx.reader.wire import Span, without_weights
from fastnorm.onnx.translations.standard.experimental import EXPERIMENTAL
from fastnorm.onnx.translations.standard.shapes import element_type
from fastnorm.onnx.translations.table import TRANSLATIONS, require, translation_at

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto
OverridesOf = Callable[[onnx.GraphProto], Overrides]
FIRST_OPSET, _LAST_OPSET = 6, onnx.defs.onnx_opset_version()
# Equal attributes of up to this many bytes are decoded and checked once.
_LARGEST_SHARED = 256
# ONNX Runtime takes these in the standard's domain, also in opsets that lack them.
_BORROWED = {"LayerNormalization", "SimplifiedLayerNormalization", *EXPERIMENTAL}
_ANY_TENSOR = onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(np.zeros(1)))


class Step(NamedTuple):
    operator: str
    name: str
    inputs: list[str]  # "" for one left out
    outputs: list[str]
    attributes: dict[str, Any]
    opset: int = 0  # a local function has its own; 0 stands for the model's
    decides: bool = False  # a length or an index; see _deciding.py


class Input(NamedTuple):
    dtype: np.dtype | None
    shape: tuple[int | str, ...] | None  # with a name for each free length


class Contents(NamedTuple):
    opset: int
    inputs: dict[str, Input]
    outputs: list[str]
    weights: dict[str, np.ndarray]
    steps: list[Step]  # each after those that it reads from
    # What the file says of its outputs and of itself. The pickles of 0.1.0 have neither.
    output_types: Sequence[tuple[Any, Any]] = ()
    metadata: dict[str, Any] | None = None
    parameters: Sequence[tuple[str, int]] = ()  # of a loop's body, each with its declared rank


def _parse(file: BinaryIO) -> tuple[onnx.ModelProto, list[Span | None]]:
    pointer = b"version https://git-lfs"
    head = file.read(len(pointer))
    require(head != pointer, "it is a Git LFS pointer, not the model; run git lfs pull")
    require(
        head[4:8] != b"ORTM",
        "it is in ONNX Runtime's own .ort format, which is not supported; load its .onnx file",
    )
    try:
        data, lifted = without_weights(file)
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model, lifted = onnx.ModelProto(), []
    require(model.graph.output and model.opset_import, "it is truncated, damaged or not an ONNX model")
    return model, lifted


@cache
def _schema(operator: str, opset: int) -> Any:
    return onnx.defs.get_schema(operator, opset) if onnx.defs.has(operator, opset) else None


@cache
def _defaults(operator: str, opset: int) -> dict[str, onnx.AttributeProto]:
    declared = getattr(_schema(operator, opset), "attributes", {})
    return {name: one.default_value for name, one in declared.items()}


def _opset_problem(opset: int) -> Iterator[str]:
    if not FIRST_OPSET <= opset <= _LAST_OPSET:
        yield f"opset {opset} (only {FIRST_OPSET} to {_LAST_OPSET} are)"


class _Reader:
    """Turns graphs into Contents, and gathers all in them that is not supported."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self.problems: list[str] = []
        self.forms: dict[Hashable, Node] = {}  # the first standard node of each form
        # By the id of a message, which is held so that the id stays its own. Calls of a function share these.
        self._decoded: dict[int, tuple[Any, Any]] = {}
        self._attributes: dict[Hashable, Any] = {}

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._value, value))
        if not isinstance(value, onnx.TensorProto):
            return value.decode(errors="replace") if isinstance(value, bytes) else value
        if id(value) not in self._decoded:
            self._decoded[id(value)] = value, self._tensors.array_of(value)
        return self._decoded[id(value)][1]

    def _attribute(self, message: onnx.AttributeProto) -> tuple[Hashable, Any]:
        """What tells it from others, and its value."""
        if id(message) not in self._decoded:
            data = message.SerializeToString()
            key = data if len(data) <= _LARGEST_SHARED else id(message)
            if key not in self._attributes:
                self._attributes[key] = key, self._value(onnx.helper.get_attribute_value(message))
            self._decoded[id(message)] = message, self._attributes[key]
        return self._decoded[id(message)][1]

    def graph(self, body: Body, opset: int = 0, lifted: Sequence[np.ndarray | None] = ()) -> Contents:
        graph, renamed, nodes = body
        self.problems += ["sparse weights"] * bool(graph.sparse_initializer)
        for tensor in graph.initializer[:]:
            if element_type(tensor.data_type) is None:
                self.problems.append(f"weights of type {onnx.TensorProto.DataType.Name(tensor.data_type)}")
        inputs, steps = {renamed(value.name): type_of(value) for value in graph.input}, []
        weights = {
            renamed(tensor.name): self._value(tensor) if array is None else array
            for tensor, array in itertools.zip_longest(graph.initializer[:], lifted)
        }
        for node in nodes:
            constant = self._constant(node) if node.operator == "Constant" else None
            if constant is None or node.outputs[0] in weights or node.outputs[0] in inputs:
                steps += self._steps(node)
            else:
                weights[node.outputs[0]] = constant
        outputs = [renamed(value.name) for value in graph.output]
        types = [(one.dtype, one.shape) for one in map(type_of, graph.output)]
        return Contents(opset, inputs, outputs, weights, steps, types)

    def _constant(self, node: Node) -> np.ndarray | None:
        """Half of an exporter's nodes are Constants. One of the usual form is a weight, and takes no step."""
        is_usual = len(node.outputs) == len(node.attributes) == 1 and node.outputs[0] and not node.inputs
        if (
            is_usual
            and not node.branches
            and "value" in node.attributes
            and FIRST_OPSET <= (node.opset or 0) <= _LAST_OPSET
        ):
            _, value = self._attribute(node.attributes["value"])
            return value if type(value) is np.ndarray and is_real(value.dtype) else None
        return None

    def _branch(self, body: Body) -> Contents:
        """Its inputs are the values that it reads from the graphs around it."""
        branch = self.graph(body)
        own = {name: one for name, one in branch.inputs.items() if name not in branch.weights}
        made = {"", *own, *branch.weights, *(name for step in branch.steps for name in step.outputs)}
        used = [*(name for step in branch.steps for name in step.inputs), *branch.outputs]
        inputs = {name: Input(None, None) for name in used if name not in made}
        return branch._replace(
            inputs=inputs,
            steps=_in_order(branch._replace(inputs=own | inputs)),
            parameters=[(name, len(one.shape or ())) for name, one in own.items()],
        )

    def need_tensors(self, what: str, values: Iterable[onnx.ValueInfoProto]) -> None:
        others = [one.name for one in values if one.type.WhichOneof("value") not in (None, "tensor_type")]
        self.problems += [f"{what} {name!r}, which is no tensor" for name in others]

    def _steps(self, node: Node) -> list[Step]:
        steps = [self._step(node)]
        if node.operator == "Loop" and (body := node.branches.get("body")):
            steps = with_appends_stacked(steps[0])
            left = dict(steps[0].attributes["body"].parameters)
            self.need_tensors(
                "a Loop's state", (one for one in body.graph.input if body.renamed(one.name) in left)
            )
        return steps

    def _step(self, node: Node) -> Step:
        operator, inputs, outputs = node.operator, list(node.inputs), list(node.outputs)
        # The number of a Split's outputs decides their lengths.
        while outputs and not outputs[-1] and operator != "Split":
            outputs.pop()
        if operator not in TRANSLATIONS:
            self.problems.append(f"operator {operator}")
            return Step(operator, node.name, inputs, outputs, {})
        is_borrowed = operator in _BORROWED and not _schema(operator, node.opset or 0)
        is_standard = "." not in operator and not is_borrowed
        if is_standard and node.opset is None:
            raise ValueError(f"{operator} node {node.name!r}: the standard opset is not imported")
        opset = self._opset(operator, node.opset or 0) if is_standard else 0
        translation = translation_at(operator, opset)
        attributes = {}
        # All that the standard's checker looks at.
        form: list[Hashable] = [operator, opset, *map(bool, inputs), None, *map(bool, node.outputs)]
        form += node.branches
        for name, message in node.attributes.items():
            key, attributes[name] = self._attribute(message)
            form.append((name, message.type == TENSOR or key))
        for name, body in node.branches.items():
            attributes[name] = self._branch(body)
            inputs += attributes[name].inputs
        # An attribute that is not supported does no harm at its default.
        for name, message in node.attributes.items():
            default = None if name in translation.attributes else _defaults(operator, opset).get(name)
            if default and message.type == default.type and attributes[name] == self._attribute(default)[1]:
                del attributes[name]
        for one in translation.unsupported(attributes, inputs, len(outputs)):
            self.problems.append(f"{operator} {one}")
        if is_standard and (key := tuple(form)) not in self.forms:
            self.forms[key] = node._replace(opset=opset)
        return Step(operator, node.name, inputs, outputs, attributes, opset)

    def _opset(self, operator: str, opset: int) -> int:
        """An early opset will do for operators that had not changed by the first supported."""
        if FIRST_OPSET <= opset <= _LAST_OPSET and operator != "Scan":
            return opset
        if 0 < opset < FIRST_OPSET and (schema := _schema(operator, FIRST_OPSET)):
            opset = FIRST_OPSET if schema.since_version <= opset else opset
        self.problems += _opset_problem(opset)
        self.problems += ["Scan of opset 8, with a batch axis"] * ((operator, opset) == ("Scan", 8))
        return min(max(opset, FIRST_OPSET), _LAST_OPSET)


def type_of(value: onnx.ValueInfoProto) -> Input:
    tensor = value.type.tensor_type
    lengths = [
        one.dim_value if one.HasField("dim_value") and one.dim_value >= 0 else one.dim_param or "?"
        for one in tensor.shape.dim
    ]
    return Input(element_type(tensor.elem_type), tuple(lengths) if tensor.HasField("shape") else None)


def _check_against_standard(node: Node) -> None:
    what = f"{node.operator} node {node.name!r}"
    if node.operator == "If":
        # The checker does not know the values around a branch.
        require(len(node.inputs) == 1 and node.inputs[0], f"{what} must have one input")
        require(len(node.branches) == 2, f"{what} must have two branches")
        return
    graphs = ["body"] * (node.operator in ("Loop", "Scan"))
    require(
        list(node.branches) == graphs, f"{what} takes {'a body' if graphs else 'no graph'} as an attribute"
    )
    assert node.opset is not None
    # The checker rejects this group norm, and exporters write constants in the forms of later opsets.
    if node.operator == "Constant" or (node.operator == "GroupNormalization" and 18 <= node.opset < 21):
        return
    proto = onnx.NodeProto(op_type=node.operator, input=node.inputs, output=node.outputs)
    for name, attribute in node.attributes.items():
        # It would look for a tensor's file in the working directory.
        proto.attribute.append(_ANY_TENSOR if attribute.type == TENSOR else attribute)
        proto.attribute[-1].name = name
    proto.attribute.extend(onnx.helper.make_attribute(name, onnx.GraphProto(name=name)) for name in graphs)
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": node.opset}
    try:
        onnx.checker.check_node(proto, context)
    except onnx.checker.ValidationError as error:
        raise ValueError(f"{what}: {error}") from None


def _in_order(contents: Contents) -> list[Step]:
    steps, makers = contents.steps, dict.fromkeys(["", *contents.inputs, *contents.weights], -1)
    for number, step in enumerate(steps):
        for name in filter(None, step.outputs):
            if name in makers:
                raise ValueError(f"the value {name!r} is made twice")
            makers[name] = number
    require(all(contents.outputs), "an output has no name")
    for name in (*contents.outputs, *(name for step in steps for name in step.inputs)):
        if name not in makers:
            raise ValueError(f"nothing makes the value {name!r}")
    # The file's own order, where it is valid, keeps fewer values alive at once.
    if all(makers[name] < number for number, step in enumerate(steps) for name in step.inputs):
        return steps
    needs = {number: [makers[name] for name in step.inputs] for number, step in enumerate(steps)}
    try:
        return [steps[number] for number in graphlib.TopologicalSorter(needs).static_order() if number >= 0]
    except graphlib.CycleError as error:
        raise ValueError(
            f"its graph has a cycle: {' -> '.join(steps[one].name for one in error.args[1])}"
        ) from None


def _metadata(model: onnx.ModelProto) -> dict[str, Any]:
    return {
        "producer_name": model.producer_name,
        "graph_name": model.graph.name,
        "domain": model.domain,
        "description": model.doc_string,
        "graph_description": model.graph.doc_string,
        "custom_metadata_map": {one.key: one.value for one in model.metadata_props},
    } | ({"version": model.model_version} if model.HasField("model_version") else {})


def _contents(file: BinaryIO, tensors: Tensors, overrides_of: OverridesOf | None) -> Contents:
    model, spans = _parse(file)
    overrides = overrides_of(model.graph) if overrides_of else Overrides({}, {})
    apply_overrides(model.graph, overrides)
    lifted = [
        overrides.weights[one.name]
        if one.name in overrides.weights
        else span and tensors.lifted(one, file, span)
        for one, span in itertools.zip_longest(model.graph.initializer[:], spans)
    ]
    opset, reader = standard_opset(model.opset_import), _Reader(tensors)
    reader.problems += () if opset is None or 0 < opset < FIRST_OPSET else _opset_problem(opset)
    contents = reader.graph(inlined(model), max(opset or 0, FIRST_OPSET), lifted)
    reader.problems += [
        f"the type of input {name!r}" for name, one in contents.inputs.items() if one.dtype is None
    ]
    reader.need_tensors("the output", model.graph.output)
    require(not reader.problems, f"not supported: {'; '.join(dict.fromkeys(reader.problems))}")
    for node in reader.forms.values():
        _check_against_standard(node)
    return contents._replace(steps=_in_order(contents), metadata=_metadata(model))


def read(source: Source, overrides_of: OverridesOf | None = None) -> Contents:
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    path = None if isinstance(source, bytes | bytearray | memoryview) else Path(source).absolute()
    try:
        with path.open("rb") if path else io.BytesIO(source) as file, Tensors(path) as tensors:  # type: ignore[arg-type]
            return _contents(file if file.seekable() else io.BytesIO(file.read()), tensors, overrides_of)
    except (ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
        raise ValueError(f"cannot load {source if path else 'the model'!s}: {error}") from None
