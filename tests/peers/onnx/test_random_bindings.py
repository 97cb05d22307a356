"""Random calls on a binding, many of them mistaken. Each gets a clear error, or NumPy's answer.

Every address is that of a live buffer of the test's own, which is larger than what is declared of it.
"""

import numpy as np
import onnxruntime
import pytest
from damage import pick
from onnx import TensorProto
from onnx_files import model_of
from onnxruntime import OrtValue
from programs import ROUNDS, SEED

from fastnorm.onnx import InferenceSession

MODEL = model_of(
    "(float[n,4] a, float[n,4] b) => (float[n,4] sum, float[4,n] turned, float[n,4] same, int64[2] shape)",
    "sum = Add(a, b) turned = Transpose(a) same = Identity(b) shape = Shape(a)",
).SerializeToString()
ORACLES = {
    "sum": lambda a, b: a + b,
    "turned": lambda a, b: a.T,
    "same": lambda a, b: b,
    "shape": lambda a, b: np.int64(a.shape),
}
TYPES = np.float32, np.float64, np.int64, np.uint8, np.bool_, np.float16
BAD_TYPES = object, str, "nothing", np.complex64, TensorProto.STRING, 0, -1, 999, 1.5, [1]
BAD_SHAPES = (-1, 4), (2.5, 4), ("2", 4), 3, (None,), (1,) * 70
ERRORS = ValueError, TypeError, RuntimeError
MEMORY_BYTES = 4096


class Program:
    """It makes the calls, and notes beside them what is bound."""

    def __init__(self, rng, session):
        self.rng, self.session, self.binding = rng, session, session.io_binding()
        self.memory = np.zeros(MEMORY_BYTES, np.uint8)
        self.rows, self.inputs, self.outputs, self.answers = 2, {}, {}, 0

    def rarely(self):
        return self.rng.random() < 0.06

    def view(self, shape, dtype):
        """Views often overlap, and some are not aligned."""
        if self.rarely():
            shape = tuple(self.rng.integers(0, 5, self.rng.integers(4)).tolist())
        dtype = pick(self.rng, TYPES) if self.rarely() else dtype
        start = 1 if self.rarely() else 16 * int(self.rng.integers(40))
        return np.ndarray(shape, dtype, self.memory, start)

    def bind_address(self, method, name, array):
        arguments = [name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data]
        if self.rarely():
            place, choices = pick(
                self.rng, [(0, ["w", None]), (1, ["cuda"]), (3, BAD_TYPES), (4, BAD_SHAPES)]
            )
            arguments[place] = pick(self.rng, choices)
            with pytest.raises(ERRORS):
                method(*arguments)
        method(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)

    def bind_input(self, name):
        array, way = self.view((self.rows, 4), np.float32), self.rng.integers(3)
        if way == 0:
            self.binding.bind_cpu_input(name, array)
        elif way == 1:
            self.binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array))
        else:
            self.bind_address(self.binding.bind_input, name, array)
        self.inputs[name] = array

    def bind_output(self, name):
        like = ORACLES[name](*np.zeros((2, self.rows, 4), np.float32))
        array, way = self.view(like.shape, like.dtype), self.rng.integers(3)
        if way == 0:
            self.binding.bind_output(name)
        elif way == 1:
            self.binding.bind_ortvalue_output(name, OrtValue.ortvalue_from_numpy(array))
        else:
            self.bind_address(self.binding.bind_output, name, array)
        self.outputs[name] = array if way else None

    def expected(self):
        """Return the results by name, or None if the run must be refused."""
        a, b = inputs = self.inputs.get("a"), self.inputs.get("b")
        if not self.outputs or any(x is None or x.dtype != "f" or x.shape[1:] != (4,) for x in inputs):
            return None
        try:
            with np.errstate(all="ignore"):
                results = {name: oracle(a, b).copy() for name, oracle in ORACLES.items()}
        except ValueError:  # as in ONNX Runtime, even a node that no bound output needs may fail
            return None
        buffers = [(x, results[name]) for name, x in self.outputs.items() if x is not None]
        return results if all((x.shape, x.dtype) == (y.shape, y.dtype) for x, y in buffers) else None

    def run(self):
        self.memory.view(np.float32)[:] = self.rng.standard_normal(MEMORY_BYTES // 4)
        before, expected = self.memory.copy(), self.expected()
        if expected is None:
            with pytest.raises(ERRORS):
                self.session.run_with_iobinding(self.binding)
            assert np.array_equal(self.memory, before)
            return
        self.session.run_with_iobinding(self.binding)
        self.answers += 1
        buffers = [x for x in self.outputs.values() if x is not None]
        found = self.binding.copy_outputs_to_cpu(), [value.numpy() for value in self.binding.get_outputs()]
        for (name, buffer), *results in zip(self.outputs.items(), *found, strict=True):
            if buffer is None or sum(np.shares_memory(buffer, other) for other in buffers) < 2:
                for result in results + [buffer] * (buffer is not None):
                    np.testing.assert_array_equal(result, expected[name], strict=True)
        after = self.memory.copy()
        self.memory[:] = 0
        for buffer in buffers:
            buffer.reshape(-1).view(np.uint8)[:] = 1
        assert np.array_equal(after[self.memory == 0], before[self.memory == 0])

    def clear_inputs(self):
        self.binding.clear_binding_inputs()
        self.inputs.clear()

    def clear_outputs(self):
        self.binding.clear_binding_outputs()
        self.outputs.clear()

    def resize(self):
        self.rows = int(self.rng.integers(6))
        for name in "ab":
            self.bind_input(name)

    def step(self):
        actions = [self.run] * 4 + [self.resize, self.clear_outputs]
        actions += [lambda: self.bind_input(pick(self.rng, "ab"))] * 2
        actions += [lambda: self.bind_output(pick(self.rng, list(ORACLES)))] * 4
        (self.clear_inputs if self.rng.random() < 0.02 else pick(self.rng, actions))()


@pytest.mark.parametrize("is_switched", [False, True])
def test_random_calls(is_switched, install, monkeypatch):
    if is_switched:
        install()
        # ONNX Runtime would take over at some of the mistakes, and it is not what is tested.
        monkeypatch.setattr("fastnorm.onnx._switching.recipe.Recipe.session", lambda _: None)
    session, answers = (onnxruntime.InferenceSession if is_switched else InferenceSession)(MODEL), 0
    for number in range(count := round(60 * ROUNDS)):
        program = Program(np.random.default_rng([SEED, is_switched, number]), session)
        program.resize()
        for _ in range(40):
            program.step()
        answers += program.answers
    assert answers > count
