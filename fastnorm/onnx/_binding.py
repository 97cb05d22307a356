"""A stand-in for ONNX Runtime's IOBinding."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastnorm.arrays.arguments import is_real
from fastnorm.onnx._model import Model, RunOptionsLike
from fastnorm.onnx.element_types import element_type as dtype_of_code
from fastnorm.onnx.reader.ort_values import array_at, array_of, onnx_runtime, ort_value_of, ort_value_over

if TYPE_CHECKING:
    from onnxruntime import OrtValue


def _check_device(name: str, device_type: str) -> None:
    if device_type != "cpu":
        raise ValueError(f"{name!r} must be bound on the device 'cpu', not {device_type!r}")


def _buffer(name: str, element_type: DTypeLike | int, shape: Sequence[int], address: int) -> np.ndarray:
    dtype = dtype_of_code(int(element_type)) if isinstance(element_type, Integral) else np.dtype(element_type)  # type: ignore[arg-type]
    if dtype is None or not is_real(dtype):
        raise TypeError(f"the element type of {name!r} must be one of numbers or bools, not {element_type!r}")
    shape, address = tuple(map(operator.index, shape)), operator.index(address)
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape of {name!r} must have no negative length, but is {shape}")
    if address <= 0 and 0 not in shape:
        raise ValueError(f"the buffer of {name!r} must have an address, not {address}")
    return array_at(address, dtype, shape)


class IOBinding:
    """The inputs and the outputs of a session's ``run_with_iobinding``. The methods are ONNX Runtime's.

    Each run reads the memory that is bound as it is then. Memory that is bound by its address must be in C
    order, and the caller must keep it alive. An element type is NumPy's, or ONNX's number for one.
    Only the methods that give OrtValues need ONNX Runtime.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) { y = Relu(x) }'
    >>> session = fn.onnx.InferenceSession(onnx.parser.parse_model(text))
    >>> binding = session.io_binding()
    >>> binding.bind_cpu_input("x", np.float32([-1, 2]))
    >>> binding.bind_output("y")
    >>> session.run_with_iobinding(binding)
    >>> binding.copy_outputs_to_cpu()
    [array([0., 2.], dtype=float32)]
    """

    def __init__(self, session: Model) -> None:
        if not isinstance(session, Model):
            raise TypeError(f"IOBinding: session must be fastnorm's, not {type(session).__name__}")
        self._session = session
        self._inputs: dict[str, ArrayLike] = {}
        # In the order of their first binding. One that is left to be allocated is None until a run.
        self._outputs: dict[str, np.ndarray | None] = {}
        self._buffers: dict[str, np.ndarray] = {}  # the outputs whose memory is the caller's
        self._values: dict[str, OrtValue] = {}  # the outputs of which the caller has an OrtValue

    def bind_cpu_input(self, name: str, arr_on_cpu: ArrayLike) -> None:
        """Bind an array. As in ONNX Runtime, one that is not in C order is copied now.

        Parameters
        ----------
        name : str
            The name of one of the model's inputs.
        arr_on_cpu : array_like
            The input. An array must have the input's dtype.
        """
        if name not in self._session._engine.graph.inputs:
            names = list(self._session.input_names)
            raise ValueError(f"there is no input {name!r}; the model's inputs are {names}")
        if isinstance(arr_on_cpu, np.ndarray) and not arr_on_cpu.flags.c_contiguous:
            arr_on_cpu = arr_on_cpu.copy()
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Bind the memory at an address.

        Parameters
        ----------
        name : str
            The name of one of the model's inputs.
        device_type : str
            It must be ``"cpu"``.
        device_id : int
            It is ignored.
        element_type : dtype or int
            The type of the elements, or its number in ``onnx.TensorProto``.
        shape : sequence of int
            The shape of the input.
        buffer_ptr : int
            The address of the first element.
        """
        _check_device(name, device_type)
        self.bind_cpu_input(name, _buffer(name, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Bind an OrtValue, such as an output of an earlier run.

        Parameters
        ----------
        name : str
            The name of one of the model's inputs.
        ortvalue : onnxruntime.OrtValue
            A tensor on the CPU.
        """
        self.bind_cpu_input(name, array_of(ortvalue, name))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Bind the memory at an address, or without one leave the output to be allocated.

        Parameters
        ----------
        name : str
            The name of one of the model's outputs.
        device_type : str, optional
            It must be ``"cpu"``.
        device_id : int, optional
            It is ignored.
        element_type : dtype or int, optional
            The output's type, or its number in ``onnx.TensorProto``. It is needed with `buffer_ptr`.
        shape : sequence of int, optional
            The shape that the output will have. It is needed with `buffer_ptr`.
        buffer_ptr : int, optional
            The address at which each run writes the output.
        """
        _check_device(name, device_type)
        if buffer_ptr is None:
            self._bind_output(name, None)
        elif element_type is None or shape is None:
            raise ValueError(f"output {name!r} has a buffer_ptr, so it needs an element_type and a shape")
        else:
            self._bind_output(name, _buffer(name, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Have the output written into an OrtValue.

        Parameters
        ----------
        name : str
            The name of one of the model's outputs.
        ortvalue : onnxruntime.OrtValue
            A tensor on the CPU, with the output's dtype and shape.
        """
        self._bind_output(name, array_of(ortvalue, name))
        self._values[name] = ortvalue

    def _bind_output(self, name: str, buffer: np.ndarray | None) -> None:
        if name not in self._session.output_names:
            names = list(self._session.output_names)
            raise ValueError(f"there is no output {name!r}; the model's outputs are {names}")
        self._outputs[name] = buffer
        self._values.pop(name, None)
        if buffer is None:
            self._buffers.pop(name, None)
        else:
            self._buffers[name] = buffer

    def _run(self, run_options: RunOptionsLike | None) -> None:
        if not self._outputs:
            raise ValueError("run_with_iobinding: no output is bound")
        names = list(self._outputs)
        results = self._session._run(names, self._inputs, run_options, self._buffers)
        for name, result in zip(names, results):
            last = self._outputs[name]
            if result is last:
                continue
            # ONNX Runtime writes each run's output into the OrtValue that it allocated for the first.
            if last is not None and name in self._values and last.shape == result.shape:
                last[...] = result
            else:
                self._outputs[name] = result
                self._values.pop(name, None)

    def _results(self) -> dict[str, np.ndarray]:
        results = {name: array for name, array in self._outputs.items() if array is not None}
        if missing := [name for name in self._outputs if name not in results]:
            raise RuntimeError(f"output {missing[0]!r} has no value before run_with_iobinding")
        return results

    def _value(self, name: str, array: np.ndarray) -> OrtValue:
        if name not in self._values:
            value = self._values[name] = (ort_value_over if name in self._buffers else ort_value_of)(array)
            if name not in self._buffers:
                self._outputs[name] = array_of(value, name)  # it may hold a copy
        return self._values[name]

    def _allocated_values(self) -> dict[str, OrtValue]:
        """Return the outputs that earlier runs have allocated."""
        return {
            name: self._value(name, array)
            for name, array in self._outputs.items()
            if array is not None and name not in self._buffers
        }

    def get_outputs(self) -> list[OrtValue]:
        """The outputs, in the order of their binding. The next run overwrites those of the same shape."""
        return [self._value(name, array) for name, array in self._results().items()]

    def get_outputs_as_ortvaluevector(self) -> Sequence[object]:
        """The same, in ONNX Runtime's ``OrtValueVector``."""
        vector = onnx_runtime().C.OrtValueVector()
        for value in self.get_outputs():
            vector.push_back(value._get_c_value())
        return vector

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        """Copies of the outputs, in the order of their binding."""
        return [array.copy() for array in self._results().values()]

    def clear_binding_inputs(self) -> None:
        """Forget the inputs."""
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        """Forget the outputs."""
        for bound in (self._outputs, self._buffers, self._values):
            bound.clear()

    def synchronize_inputs(self) -> None:
        """A CPU has nothing to wait for, here or in `synchronize_outputs`."""

    synchronize_outputs = synchronize_inputs
