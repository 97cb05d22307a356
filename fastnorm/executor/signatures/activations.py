"""The elementwise passes of the module ``_kernels``. A call's arrays are dense, in one memory order."""

from typing import NamedTuple, Protocol

from fastnorm.executor.signatures.base import Binder, FusedActivation, View, signature


@signature
class ActivationCall(NamedTuple):
    """Computes ``out = activation(x + addend)``."""

    x: View
    addend: View | None
    out: View
    activation: FusedActivation


@signature
class ActivationBackwardCall(NamedTuple):
    x: View
    grad_output: View
    grad_input: View
    activation: FusedActivation


@signature
class HalfArithmeticCall(NamedTuple):
    out: View
    x: View
    y: View  # its elements repeat until they are as many as those of `x`
    operation: int  # x + y, x * y, x - y, x / y, y - x, y / x, their maximum or their minimum


class ActivationKernels(Protocol):
    add_and_activate: Binder[ActivationCall]
    activation_backward: Binder[ActivationBackwardCall]
    half_arithmetic: Binder[HalfArithmeticCall]  # only in the builds for half types
