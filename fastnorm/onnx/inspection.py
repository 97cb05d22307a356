"""What the command line and the benchmarks ask of a Model beyond its public methods."""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from fastnorm.graph.plan.native import Timing
from fastnorm.onnx._model import Model
from fastnorm.onnx.reader.contents import Input


def declared_inputs(model: Model) -> dict[str, Input]:
    """The dtype and the shape of each that must be given."""
    return {name: model._engine.contents.inputs[name] for name in model.input_names}


def step_times(model: Model, feed: Mapping[str, ArrayLike], threads: int = 0) -> list[Timing]:
    """Of one run. With `threads`, they are modelled for that many."""
    return model._engine.profile(feed, threads)
