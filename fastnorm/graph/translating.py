"""What the translations of ONNX's operators and of PyTorch's share."""

from typing import cast

from fastnorm.graph.trace import Tracer
from fastnorm.operators.base import Traced


def as_tracer(x: Traced) -> Tracer:
    """Translations are type-checked as if they had arrays. This gives access to what only a Tracer has."""
    return cast(Tracer, x)


def as_traced(tracer: Tracer) -> Traced:
    """This is the inverse of `as_tracer`. Neither does anything at run time."""
    return cast(Traced, tracer)


def softmax(x: Traced, axis: int = -1) -> Traced:
    return as_traced(as_tracer(x).softmax(axis))


def require(condition: object, problem: str) -> None:
    """Refuse the node that is being translated, unless the condition holds."""
    if not condition:
        raise ValueError(problem)
