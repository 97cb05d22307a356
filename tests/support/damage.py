"""Random damage to an ONNX model and to its inputs."""

import math

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from fastnorm.onnx.translations.table import TRANSLATIONS

INTEGERS = [*range(-3, 6), 0, 0, -1, 8, 9, 17, 64, 65, -100, 257, 1000]
INTEGERS += [sign * 2**power + step for sign in (1, -1) for power in (31, 32, 40, 62) for step in (-1, 0)] + [
    2**63 - 1,
    -(2**63),
] * 2
FLOATS = [0.0, -0.0, -1.0, 0.3, 1.0, 2.5, 1e-30, 1e9, 3e38, -3e38, np.inf, -np.inf, np.nan]
TYPES = "float32 float64 float16 int64 int32 int8 uint8 uint16 uint64 bool".split()
_LARGEST = 100_000


def pick(rng, options):
    return options[rng.integers(len(options))]


def _integer(rng, old=0):
    near = int(np.clip(old, -(2**61), 2**61))
    return pick(rng, [near - 1, near + 1, 2 * near, -near] if rng.random() < 0.3 else INTEGERS)


def _with_other_elements(rng, x):
    x = x.copy()
    for place in (
        pick(rng, [[...], *[rng.integers(x.size, size=count) for count in (1, 1, 2)]]) if x.size else ()
    ):
        new = pick(rng, FLOATS) if x.dtype.kind in "fV" else _integer(rng, int(x.flat[0]))
        x.reshape(-1)[place] = np.array(new).astype(x.dtype)
    return x


def other_length(rng, old):
    return pick(rng, [0, 1, 1, 2, old + 1, old + 1, max(old - 1, 0), 2 * old, 17])


def _resized(x, shape):
    return np.resize(x, shape) if math.prod(shape) <= _LARGEST else x


def _with_other_shape(rng, x):
    shape, at = list(x.shape), rng.integers(x.ndim + 1)
    if at < x.ndim and rng.random() < 0.7:
        shape[at] = other_length(rng, shape[at])
    else:
        shape[at : at + 1] = pick(rng, [[], [1, *shape[at : at + 1]], [*shape[at : at + 1], 2], [1] * 7])
    return _resized(x, shape)


def _with_other_type(rng, x):
    return x.astype(np.float64).astype(pick(rng, TYPES))


def _changed(rng, x):
    if x.dtype.kind in "Oc":
        return x
    changes = [_with_other_elements] * (4 if x.dtype.kind == "i" else 1) + [_with_other_shape] * 3
    return pick(rng, [*changes, *[_with_other_type] * 2])(rng, x)


def other_feed(rng, feed):
    """One input changes, or else every axis that has some length."""
    if not feed:
        return feed
    name, lengths = pick(rng, list(feed)), [length for x in feed.values() for length in x.shape]
    if not lengths or rng.random() < 0.6:
        return feed | {name: _changed(rng, feed[name])}
    new = other_length(rng, old := pick(rng, lengths))
    return {
        name: _resized(x, [new if length == old else length for length in x.shape])
        for name, x in feed.items()
    }


def _graphs(graph):
    inner = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    return [graph, *(found for subgraph in inner for found in _graphs(subgraph))]


def _nodes(model):
    return [node for graph in _graphs(model.graph) for node in graph.node]


def _tensors(model):
    found = [attribute.t for node in _nodes(model) for attribute in node.attribute if attribute.HasField("t")]
    return found + list(model.graph.initializer)


def _declare(rng, value, x):
    shape = pick(rng, [x.shape, None, None, [f"length{length}" for length in x.shape]])
    value.CopyFrom(helper.make_tensor_value_info(value.name, helper.np_dtype_to_tensor_dtype(x.dtype), shape))


def _loosen(rng, model, feed):
    """Harmless: some inputs become weights, and others get free lengths."""
    share = pick(rng, [0, 0.5, 1])
    for number, value in reversed(list(enumerate(model.graph.input))):
        if value.name in feed and rng.random() < share * (1 if number else 0.2):
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(value.name), value.name))
            del model.graph.input[number]
        elif value.name in feed:
            _declare(rng, value, feed[value.name])


def _an_array(rng, model, feed):
    inputs = [declared for declared in model.graph.input if declared.name in feed]
    if not (options := inputs + _tensors(model)):
        return
    if isinstance(target := pick(rng, options), onnx.TensorProto):
        target.CopyFrom(numpy_helper.from_array(_changed(rng, numpy_helper.to_array(target)), target.name))
    else:
        feed[target.name] = _changed(rng, feed[target.name])
        _declare(rng, target, feed[target.name])


def _a_huge_view(rng, model, feed):
    """An input of a node is replaced by one that takes no memory, however long its axes."""
    arrays = feed | {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    places = [(node, at) for node in model.graph.node for at, name in enumerate(node.input) if name in arrays]
    if not places:
        return
    node, at = pick(rng, places)
    x, name = arrays[node.input[at]], f"huge{len(model.graph.node)}"
    shape = np.array(x.shape or [1], np.int64)
    shape[rng.integers(len(shape))] = pick(rng, [2**39, 2**50, 2**62])
    shape[rng.integers(len(shape))] *= rng.integers(2)
    node.input[at], value = name, numpy_helper.from_array(np.resize(x, 1) if x.size else np.zeros(1))
    model.graph.initializer.append(numpy_helper.from_array(shape, f"{name} shape"))
    model.graph.node.insert(0, helper.make_node("ConstantOfShape", [f"{name} shape"], [name], value=value))


def _change_attribute(rng, attribute):
    if attribute.type == AttributeProto.INT:
        attribute.i = _integer(rng, attribute.i)
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = pick(rng, FLOATS)
    elif attribute.type == AttributeProto.STRING:
        attribute.s = pick(
            rng,
            [b"", attribute.s[1:], attribute.s[::-1], attribute.s * 2, b"SAME_UPPER", b"reflect", b"cubic"],
        )
    elif items := attribute.ints or attribute.floats or attribute.strings:
        at, way = rng.integers(len(items)), rng.integers(6)
        if way == 0:
            del items[at:]
        elif way == 1 or attribute.strings:
            items.append(items[at])
        else:
            new = _integer(rng, items[at]) if attribute.ints else pick(rng, FLOATS)
            items[:] = [new if place == at or way == 2 else old for place, old in enumerate(items)]


def _an_attribute(rng, model, feed):
    if found := [attribute for node in _nodes(model) for attribute in node.attribute]:
        _change_attribute(rng, pick(rng, found))
    else:
        _an_array(rng, model, feed)


def _another_attribute(rng, model, feed):
    node = pick(rng, _nodes(model))
    translation = TRANSLATIONS.get(f"{node.domain}.{node.op_type}".lstrip("."))
    if node.attribute and rng.random() < 0.25:
        del node.attribute[rng.integers(len(node.attribute))]
    elif names := sorted(
        {*getattr(translation, "attributes", ())} - {attribute.name for attribute in node.attribute}
    ):
        name, usual = pick(rng, names), [1, 1, 1.0, [1], [1, 1], [1, 1, 1, 1], "none"]
        if not node.domain and (declared := onnx.defs.has(node.op_type) and _declared(node, name)):
            usual = [
                candidate for candidate in usual if helper.make_attribute("", candidate).type == declared
            ] or usual
        node.attribute.append(helper.make_attribute(name, pick(rng, usual)))
        _change_attribute(rng, node.attribute[-1])
    else:
        _an_array(rng, model, feed)


def _declared(node, name):
    attribute = onnx.defs.get_schema(node.op_type).attributes.get(name)
    return attribute and int(attribute.type)


def _wiring(rng, model, _):
    graph = pick(rng, _graphs(model.graph))
    node, ends = pick(rng, graph.node or model.graph.node), pick(rng, [graph.input, graph.output])
    names = ["", *(name for peer in _nodes(model) for name in (*peer.input, *peer.output))]
    at, way = rng.integers(len(node.input) + 1), rng.integers(8)
    if way == 0:
        del node.input[at:]
    elif way == 1:
        node.output.append("more")
        graph.output.add(name="more")
    elif way == 2 and ends:
        del ends[rng.integers(len(ends))]
    elif way == 3:
        node.domain, _, node.op_type = pick(rng, list(TRANSLATIONS)).rpartition(".")
        del node.attribute[:]
    else:
        node.input[at : at + 1] = [pick(rng, names) if way > 4 else ""]


def _opset(rng, model, _):
    model.opset_import[0].version = rng.integers(5, onnx.defs.onnx_opset_version() + 1)


def _a_header(rng, model):
    """The data of the tensor stays as it is."""
    if tensors := _tensors(model):
        tensor = pick(rng, tensors)
        if rng.random() < 0.3:
            tensor.data_type = rng.integers(30)
        else:
            tensor.dims[(at := int(rng.integers(len(tensor.dims) + 1))) : at + 1] = [_integer(rng)]


def _cut_data(rng, model):
    """The header of the tensor stays as it is."""
    if tensors := [tensor for tensor in _tensors(model) if tensor.raw_data]:
        tensor = pick(rng, tensors)
        tensor.raw_data = tensor.raw_data[: pick(rng, [-1, rng.integers(len(tensor.raw_data))])]


def _some_bytes(rng, data):
    data = bytearray(data)
    for at in rng.integers(len(data), size=rng.integers(1, 3)):
        data[at] = pick(rng, [data[at] ^ 1 << rng.integers(8), rng.integers(256)])
    return bytes(data[: rng.integers(len(data))] if rng.random() < 0.1 else data)


_DAMAGES = [_an_array] * 6 + [_an_attribute] * 5 + [_another_attribute, _wiring] * 3 + [_a_huge_view, _opset]


@np.errstate(all="ignore")
def damaged(rng, data, feed):
    """The bytes of a model, and several feeds. At times only the later feeds are damaged."""
    model, feed = onnx.load_model_from_string(data), dict(feed)
    _loosen(rng, model, feed)
    for _ in range(pick(rng, [0, 1, 1, 1, 1, 2, 3])):
        pick(rng, _DAMAGES)(rng, model, feed)
    if rng.random() < 0.06:
        pick(rng, [_a_header, _cut_data])(rng, model)
    data, feeds = model.SerializeToString(), [feed, other_feed(rng, feed), other_feed(rng, feed)]
    return _some_bytes(rng, data) if rng.random() < 0.08 else data, feeds
