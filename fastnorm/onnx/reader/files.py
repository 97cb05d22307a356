"""Reads an ONNX file, and checks all that can be checked before its inputs are known."""

import io
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from fastnorm.graph.translating import require
from fastnorm.onnx.ir import MetadataFields, OnnxGraph
from fastnorm.onnx.reader.blocks import with_block_weights
from fastnorm.onnx.reader.functions import inlined, standard_opset
from fastnorm.onnx.reader.graphs import GraphReader, sorted_nodes
from fastnorm.onnx.reader.narrow import with_narrow_weights
from fastnorm.onnx.reader.overrides import Overrides, apply_overrides
from fastnorm.onnx.reader.schemas import FIRST_OPSET, check_against_schema, opset_problems
from fastnorm.onnx.reader.weights import TensorReader
from fastnorm.onnx.reader.wire import Span, without_weights

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto
OverridesOf = Callable[[onnx.GraphProto], Overrides]
# These versions of the IR had to list every weight among the inputs, which therefore does not make it one.
_WEIGHTS_AS_INPUTS = 1, 2, 3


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


def _metadata(model: onnx.ModelProto) -> MetadataFields:
    fields: MetadataFields = {
        "producer_name": model.producer_name,
        "graph_name": model.graph.name,
        "domain": model.domain,
        "description": model.doc_string,
        "graph_description": model.graph.doc_string,
        "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
    }
    if model.HasField("model_version"):
        fields["version"] = model.model_version
    return fields


def _main_graph(file: BinaryIO, tensors: TensorReader, overrides_of: OverridesOf | None) -> OnnxGraph:
    model, spans = _parse(file)
    overrides = overrides_of(model.graph) if overrides_of else Overrides({}, {})
    apply_overrides(model.graph, overrides)
    if overrides.folder:
        tensors.folders = [Path(overrides.folder).resolve()]
    lifted = [
        overrides.weights[tensor.name]
        if tensor.name in overrides.weights
        else span and tensors.lifted(tensor, file, span)
        for tensor, span in itertools.zip_longest(model.graph.initializer[:], spans)
    ]
    opset, reader = standard_opset(model.opset_import), GraphReader(tensors)
    reader.problems += () if opset is None or 0 < opset < FIRST_OPSET else opset_problems(opset)
    graph = reader.graph(inlined(model), max(opset or 0, FIRST_OPSET), lifted)
    if model.ir_version in _WEIGHTS_AS_INPUTS:
        graph = graph._replace(
            inputs={name: graph.inputs[name] for name in graph.inputs if name not in graph.weights}
        )
    reader.problems += [
        f"the type of input {name!r}" for name, declared in graph.inputs.items() if declared.dtype is None
    ]
    reader.need_tensors("the output", model.graph.output)
    require(not reader.problems, f"not supported: {'; '.join(dict.fromkeys(reader.problems))}")
    for node in reader.to_check:
        check_against_schema(node)
    return graph._replace(nodes=sorted_nodes(graph), metadata=_metadata(model))


def read(source: Source, overrides_of: OverridesOf | None = None) -> OnnxGraph:
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    path = None if isinstance(source, bytes | bytearray | memoryview) else Path(source).absolute()
    try:
        with path.open("rb") if path else io.BytesIO(source) as file, TensorReader(path) as tensors:  # type: ignore[arg-type]
            graph = _main_graph(file if file.seekable() else io.BytesIO(file.read()), tensors, overrides_of)
        return with_block_weights(with_narrow_weights(graph, tensors.narrowed), tensors.nibbles)
    except (ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
        raise ValueError(f"cannot load {source if path else 'the model'!s}: {error}") from None
