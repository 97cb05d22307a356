"""The module ``_recurrent``: LSTM and GRU layers."""

from typing import NamedTuple, Protocol

from fastnorm.executor.signatures.base import Binder, View, signature


@signature
class RecurrentCall(NamedTuple):
    """The last axes of the states and sequences are the direction, the row and a dense one."""

    outputs: View  # by time
    final_hidden: View
    cells: View | None  # updated in place; a GRU has none
    projected_inputs: View  # by time
    initial_hidden: View
    packed_weights: View
    lengths: View | None
    reverses: bool  # the first direction goes backwards, as a second one always does


class RecurrentKernels(Protocol):
    lanes: int
    cells: Binder[RecurrentCall]
