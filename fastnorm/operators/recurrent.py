"""The usual LSTM, GRU and RNN layers, from their projected inputs. Only plans have them."""

import numpy as np

from fastnorm.launch.matmul import recurrent
from fastnorm.operators.base import Layout, Operator, like, only_in_plans
from fastnorm.operators.options import RecurrentOptions


def _infer(
    _: RecurrentOptions,
    projected: np.ndarray,
    _recurrence: object,
    _bias: object,
    _lengths: object,
    *states: np.ndarray,
) -> tuple[np.ndarray, ...]:
    return like(projected, shape=(projected.shape[0], *states[0].shape)), *map(like, states)


CELLS = Operator[RecurrentOptions](
    "recurrent",
    only_in_plans,
    _infer,
    prepare=lambda _, projected, recurrence, bias: recurrent.pack_cells(projected, recurrence, bias),
    job=lambda options, queue, *inputs, prepared, out: recurrent.cells(
        queue, *inputs, reverses=options.reverses, prepared=prepared, out=out
    ),
    inputs=("projected", "recurrence", "bias", "lengths", "*states"),
    packs=("recurrence", "bias"),
    layout=Layout.ROWS,
)
