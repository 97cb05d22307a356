"""What the command line and the benchmarks ask of a Model beyond its public methods."""

from collections.abc import Mapping, Sequence

from numpy.typing import ArrayLike

from fastnorm.graph.plan.native import Timing
from fastnorm.onnx._model import Model
from fastnorm.onnx.ir import TensorType


def declared_inputs(model: Model) -> dict[str, TensorType]:
    """Return the dtype and the shape of each input that must be given."""
    return {name: model._engine.graph.inputs[name] for name in model.input_names}


def declared_outputs(model: Model) -> Sequence[TensorType]:
    return model._engine.graph.output_types


def step_times(model: Model, feed: Mapping[str, ArrayLike], threads: int = 0) -> list[Timing]:
    """Time the steps of one run. With `threads`, the times are modelled for that many."""
    return model._engine.profile(feed, threads)
