"""The activations of the module ``_kernels``. The arrays of a call are dense, in one memory order."""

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


class ActivationKernels(Protocol):
    add_and_activate: Binder[ActivationCall]
    activation_backward: Binder[ActivationBackwardCall]
