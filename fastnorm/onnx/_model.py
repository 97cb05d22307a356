"""The public face of a loaded model."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.onnx._pickling import ModelState, restored_graph, stored_graph
from fastnorm.onnx.execution.buffers import Buffers, delivered
from fastnorm.onnx.execution.engine import PLAIN_RUNNER, Engine, StageRunner
from fastnorm.onnx.execution.pads import with_constant_pads
from fastnorm.onnx.ir import TensorType
from fastnorm.onnx.reader.files import Source
from fastnorm.onnx.reader.ort_values import is_from_onnx_runtime
from fastnorm.onnx.reader.probes import AdapterProbe
from fastnorm.onnx.reader.signature import Metadata, NodeArg, described, output_types_of
from fastnorm.runtime.threads import on_threads

PROVIDER = "CPUExecutionProvider"


class RunOptionsLike(Protocol):
    """ONNX Runtime's ``RunOptions``."""

    @property
    def terminate(self) -> bool: ...


def _check_terminate(options: RunOptionsLike) -> None:
    if options.terminate:
        raise RuntimeError("run: run_options.terminate is set")


class Model:
    """The model that :func:`load` returns. It may be run from several threads at once.

    Attributes
    ----------
    input_names, output_names : tuple of str
        The inputs that must be given, and the outputs, in the file's order.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) { y = Relu(x) }'
    >>> model = fn.onnx.load(onnx.parser.parse_model(text))
    >>> model.input_names, model.output_names
    (('x',), ('y',))
    >>> model.run(None, {"x": np.float32([-1, 2])})
    [array([0., 2.], dtype=float32)]
    """

    def __init__(self, engine: Engine, threads: int = 0) -> None:
        self._engine, self._threads = engine, threads
        self.input_names, self.output_names = engine.input_names, tuple(engine.graph.outputs)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: RunOptionsLike | None = None,
    ) -> list[np.ndarray]:
        """Run the model, as ONNX Runtime's ``run`` does.

        Parameters
        ----------
        output_names : sequence of str, or None
            The outputs to return, or None for all of them.
        input_feed : mapping of str to array_like
            The inputs by name. An array must have its input's dtype, and a list is converted to it.
        run_options : onnxruntime.RunOptions, optional
            Its ``terminate`` is read about every 50 ms, and its active LoRA adapters are applied.

        Returns
        -------
        list of ndarray
            The outputs, in the order that was asked for.
        """
        return self._run(output_names, input_feed, run_options)

    def _run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: RunOptionsLike | None,
        buffers: Buffers | None = None,
    ) -> list[np.ndarray]:
        """An output that has a buffer is that buffer."""
        runner, check = PLAIN_RUNNER, None
        if run_options is not None:
            if not hasattr(run_options, "terminate"):
                raise TypeError(f"run: run_options must be RunOptions, not {type(run_options).__name__}")
            check = partial(_check_terminate, run_options)
            check()
            if is_from_onnx_runtime(run_options) and (adapted := self._adapters.feed_of(run_options)):
                input_feed = {**input_feed, **adapted}
        if buffers or check:
            runner = StageRunner(buffers, check)
        if self._threads:
            results = on_threads(self._threads, self._engine.run, output_names, input_feed, runner)
        else:
            results = self._engine.run(output_names, input_feed, runner)
        return delivered(output_names or self.output_names, results, buffers) if buffers else results

    @cached_property
    def _adapters(self) -> AdapterProbe:
        return AdapterProbe({name: declared.dtype for name, declared in self._engine.graph.inputs.items()})

    def get_inputs(self) -> list[NodeArg]:
        """Return the inputs that must be given. Each has a `name`, a `type` and a `shape`.

        A type reads ``"tensor(float)"``. In a shape, a free length is its name, or None if it has none.
        """
        return [described(name, self._engine.graph.inputs[name]) for name in self.input_names]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the inputs that have a default, in the form of :meth:`get_inputs`."""
        graph = self._engine.graph
        return [described(name, declared) for name, declared in graph.inputs.items() if name in graph.weights]

    def get_outputs(self) -> list[NodeArg]:
        """Return the outputs, in the form of :meth:`get_inputs`."""
        return list(map(described, self.output_names, self._output_types))

    @cached_property
    def _output_types(self) -> list[TensorType]:
        return output_types_of(with_constant_pads(self._engine.graph))

    def get_modelmeta(self) -> Metadata:
        """Return the file's `custom_metadata_map`, `producer_name`, `graph_name`, `domain`, `version`,
        `description` and `graph_description`."""
        return Metadata(**deepcopy(self._engine.graph.metadata or {}))

    def get_providers(self) -> list[str]:
        """Return ``["CPUExecutionProvider"]``."""
        return [PROVIDER]

    def __call__(self, *inputs: ArrayLike) -> np.ndarray | Any:
        """Run on the inputs in order, and return the output, or a tuple if there are several."""
        if len(inputs) != len(self.input_names):
            raise TypeError(f"the model takes the inputs {list(self.input_names)}, not {len(inputs)} of them")
        # The file decides whether it is a tuple. With Any in its place, callers need not check.
        results = self.run(None, dict(zip(self.input_names, inputs)))
        return results[0] if len(results) == 1 else tuple(results)

    def explain(self, input_feed: Mapping[str, ArrayLike]) -> str:
        """Describe the plan for these inputs, as a compiled function's ``explain`` does.

        Parameters
        ----------
        input_feed : mapping of str to array_like
            The inputs by name, as for `run`.

        Returns
        -------
        str
            The steps of the plan, as text for a person to read.

        Examples
        --------
        >>> import onnx.parser
        >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) { y = Relu(x) }'
        >>> model = fn.onnx.load(onnx.parser.parse_model(text))
        >>> print(model.explain({"x": np.float32([-1, 2])}))
        relu x -> %0 float32[2]; peak memory of the plan: 8 bytes
        """
        return self._engine.explain(input_feed)

    def __getstate__(self) -> ModelState:
        engine = self._engine
        return {
            "contents": stored_graph(engine.whole_graph()),
            "memory_limit": engine.memory_limit,
            "precision": engine.precision,
            "threads": self._threads,
        }

    def __setstate__(self, state: ModelState) -> None:
        if "_contents" in state:  # as 0.1.0 stored it
            engine = Engine(state["_contents"], state["_memory_limit"], "default")
        else:
            engine = Engine(restored_graph(state["contents"]), state["memory_limit"], state["precision"])
        Model.__init__(self, engine, state.get("threads", 0))


def load(path_or_bytes: Source, *, memory_limit: int | None = None, precision: str = "default") -> Model:
    """Load an ONNX model. If it holds anything that is not supported, one ValueError names it all.

    Parameters
    ----------
    path_or_bytes : path, bytes or onnx.ModelProto
        The model.
    memory_limit : int, optional
        The most bytes that a run may take besides the weights. A run that would need more raises
        MemoryError before it allocates them. The default is all the memory that the process may have.
    precision : {"default", "high", "fast", "int8"}
        How much accuracy may be traded for speed; see :doc:`precision`.

    Returns
    -------
    Model
        The model, ready to run.

    Examples
    --------
    >>> import onnx.parser
    >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[N] x) => (float[N] y) { y = Relu(x) }'
    >>> model = fn.onnx.load(onnx.parser.parse_model(text))
    >>> model(np.float32([-1, 2]))
    array([0., 2.], dtype=float32)
    """
    return Model(Engine.load(path_or_bytes, memory_limit, precision))
