"""Builds an ONNX graph node by node, while ONNX Runtime runs each node at several input shapes.

A node is dropped if ONNX Runtime refuses it at any of them, or if rounding could change its result much.
"""

from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

RUNS = 4
# Relative to 1 + the largest magnitude in an array.
TOLERANCES = {"float16": 3e-2, "float32": 1e-4, "float64": 1e-6}
_LARGEST_SIZE, _LARGEST_VALUE = 6000, 1e4
_REFUSALS = (
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.NotImplemented,
    errors.RuntimeException,
)
_OPTIONS = onnxruntime.SessionOptions()
_OPTIONS.intra_op_num_threads, _OPTIONS.log_severity_level, _OPTIONS.enable_cpu_mem_arena = 1, 4, False
_OPTIONS.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL


class Unfit(Exception):
    """The node cannot be added."""


def need(condition):
    if not condition:
        raise Unfit


def type_code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Value(NamedTuple):
    name: str
    arrays: list  # one for each run
    disturbed: list  # the same, had every step rounded badly
    tolerance: float  # 0 if every runtime gives the same values

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def ndim(self):
        return self.arrays[0].ndim

    @property
    def lengths(self):
        """For each axis, its length in each run."""
        return list(zip(*(array.shape for array in self.arrays)))

    def fixed(self, axis):
        """The length of an axis that is not free."""
        need(len(set(self.lengths[axis])) == 1)
        return self.lengths[axis][0]

    def bound(self, run):
        return self.tolerance * (1 + np.abs(self.arrays[run].astype(float)).max(initial=0))


class Builder:
    def __init__(self, rng, opset):
        self.rng, self.opset = rng, opset
        self.nodes, self.inputs, self.constants, self.values = [], [], [], []
        self._count = 0
        # Each free length is 1 in one run, and no two are equal in all.
        self.free = {
            name: tuple(
                1 if run == unit_run else self.integer(2, 7) + 6 * (run == unit_run - 1)
                for run in range(RUNS)
            )
            for unit_run, name in zip(self.rng.permutation([1, 2, 3]), "nhw")
        }

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, *options):
        need(options)
        return options[self.rng.integers(len(options))]

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def random(self, shape, dtype):
        """Floats are in eighths, which makes ties and whole numbers common."""
        kind = np.dtype(dtype).kind
        if kind == "f":
            return np.asarray(self.rng.integers(-20, 21, shape) / 8, dtype)
        return np.asarray(self.rng.integers(-6 * (kind == "i"), 2 if kind == "b" else 7, shape), dtype)

    def _name(self):
        self._count += 1
        return f"v{self._count}"

    def constant(self, array, dtype=None):
        arrays = [np.asarray(array, dtype)] * RUNS
        self.constants.append(Value(self._name(), arrays, arrays, 0))
        return self.constants[-1]

    def ints(self, values):
        return self.constant(values, np.int64)

    def input(self, lengths, dtype, make=None):
        """Each length is a number, or a tuple with one for each run."""
        shapes = [
            [length[run] if isinstance(length, tuple) else length for length in lengths]
            for run in range(RUNS)
        ]
        arrays = [np.asarray((make or self.random)(shape, dtype), dtype) for shape in shapes]
        self.inputs.append(Value(self._name(), arrays, arrays, 0))
        return self.inputs[-1]

    def node(self, operator, *inputs, outputs=1, rounds=True, reads=(), **attributes):
        """None leaves an input or attribute out. A branch `reads` values that are no inputs of the node."""
        need(onnx.defs.has(operator, self.opset))
        names, known = [self._name() for _ in range(outputs)], onnx.defs.get_schema(operator, self.opset)
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        attributes = {name: setting for name, setting in attributes.items() if name in known.attributes}
        node = helper.make_node(
            operator, [operand.name if operand else "" for operand in inputs], names, **attributes
        )
        used = list({operand.name: operand for operand in (*inputs, *reads) if operand}.values())
        declared = [
            helper.make_tensor_value_info(operand.name, type_code(operand.dtype), None) for operand in used
        ]
        model = self._model([node], declared, [onnx.ValueInfoProto(name=name) for name in names])
        inherited = max((operand.tolerance for operand in used), default=0)
        try:
            session = onnxruntime.InferenceSession(model.SerializeToString(), _OPTIONS)
            found = [
                session.run(None, {operand.name: operand.arrays[run] for operand in used})
                for run in range(RUNS)
            ]
            disturbed = [
                session.run(None, {operand.name: operand.disturbed[run] for operand in used})
                if inherited
                else found[run]
                for run in range(RUNS)
            ]
        except _REFUSALS:
            raise Unfit from None
        made = [
            self._result(name, arrays, others, inherited, rounds)
            for name, arrays, others in zip(names, zip(*found), zip(*disturbed))
        ]
        self.nodes.append(node)
        self.values += made
        return made[0] if outputs == 1 else made

    def _result(self, name, arrays, disturbed, inherited, rounds):
        need(len({array.ndim for array in arrays}) == 1 and arrays[0].ndim <= 6)
        for array in arrays:
            need(array.size <= _LARGEST_SIZE and np.all(np.abs(array.astype(float)) <= _LARGEST_VALUE))
        if arrays[0].dtype.kind != "f":
            return Value(name, arrays, arrays, 0)
        own = TOLERANCES[arrays[0].dtype.name] * rounds
        value = Value(name, arrays, disturbed, max(own, inherited))
        for run, (array, disturbed_array) in enumerate(zip(arrays, disturbed)):
            need(np.all(np.abs(array.astype(float) - disturbed_array) <= value.bound(run) / 4))
        noise = [self.rng.uniform(-own, own, array.shape) * (0.3 + abs(array)) / 30 for array in arrays]
        return value._replace(disturbed=[np.asarray(a + b, a.dtype) for a, b in zip(disturbed, noise)])

    def _model(self, nodes, inputs, outputs, weights=(), functions=()):
        imports = [helper.make_opsetid("", self.opset), helper.make_opsetid("local", 1)]
        graph = helper.make_graph(nodes, "random", inputs, outputs, weights)
        return helper.make_model(graph, opset_imports=imports, ir_version=10, functions=functions)

    def attempt(self, recipe):
        """Add all of a recipe's nodes, or none."""
        lists = self.nodes, self.inputs, self.constants, self.values
        counts = list(map(len, lists))
        try:
            recipe(self)
        except Unfit:
            for entries, count in zip(lists, counts):
                del entries[count:]
            return False
        return True

    def _as_call(self, node, functions):
        """A call of a local function that holds the node, and has its attributes given or as defaults."""
        inner, name = onnx.NodeProto(op_type=node.op_type), f"F{len(functions)}"
        inner.input.extend(f"in{place}" for place in range(len(node.input)))
        inner.output.extend(f"out{place}" for place in range(len(node.output)))
        call = helper.make_node(name, node.input, node.output, domain="local")
        function = helper.make_function(
            "local", name, inner.input, inner.output, [inner], [helper.make_opsetid("", self.opset)]
        )
        for attribute in node.attribute:
            function.node[0].attribute.add(
                name=attribute.name, ref_attr_name=attribute.name, type=attribute.type
            )
            # A branch reads values that only the caller has.
            if self.chance() and attribute.type != attribute.GRAPH:
                function.attribute_proto.append(attribute)
            else:
                function.attribute.append(attribute.name)
                call.attribute.append(attribute)
        functions.append(function)
        return call

    def finished(self):
        """The model, and its outputs: every value that nothing reads, and a few others."""
        read, names = {name for node in self.nodes for name in node.input}, {}
        outputs = [value for value in self.values if value.name not in read or self.chance(0.1)]

        def declared(value):
            shape = [
                lengths[0] if len(set(lengths)) == 1 else names.setdefault(lengths, f"length{len(names)}")
                for lengths in value.lengths
            ]
            return helper.make_tensor_value_info(value.name, type_code(value.dtype), shape)

        nodes, weights, functions = [], [], []
        for constant in self.constants:
            tensor = numpy_helper.from_array(constant.arrays[0], constant.name)
            if self.chance():
                weights.append(tensor)
            else:
                nodes.append(helper.make_node("Constant", [], [constant.name], value=tensor))
        for node in self.nodes:
            nodes.append(self._as_call(node, functions) if self.chance(0.05) else node)
        inputs = list(map(declared, self.inputs))
        return self._model(nodes, inputs, list(map(declared, outputs)), weights, functions), outputs
