"""After ``onnxruntime.set_seed``, a program expects the very numbers that ONNX Runtime draws."""

from functools import wraps
from inspect import unwrap
from types import ModuleType

from fastnorm.onnx.ir import OnnxGraph, OnnxNode

_DRAWING = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_is_seeded = False


def _draws(node: OnnxNode) -> bool:
    """Dropout's third input may put it in training mode."""
    return node.operator in _DRAWING or (node.operator == "Dropout" and any(node.inputs[2:]))


def check(graph: OnnxGraph) -> None:
    """ONNX Runtime reads the seed when it makes a session."""
    if _is_seeded and (node := next(filter(_draws, graph.all_nodes()), None)):
        raise ValueError(f"the program has called set_seed, and {node.origin} draws random numbers")


def switch(onnxruntime: ModuleType) -> None:
    theirs = unwrap(onnxruntime.set_seed)

    @wraps(theirs)
    def set_seed(seed: int) -> None:
        global _is_seeded
        theirs(seed)
        _is_seeded = True

    vars(onnxruntime)["set_seed"] = set_seed
