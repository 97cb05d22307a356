"""Steps that the recorder makes by itself."""

import numpy as np
import pytest

from fastnorm._native.runtime._launch import MOST_NUMBERS
from fastnorm.arrays.lengths import Scope
from fastnorm.executor.recorder import Recorder


@pytest.mark.parametrize("count", [0, 1, MOST_NUMBERS, 2 * MOST_NUMBERS + 1])
def test_a_vector_of_numbers_follows_a_free_length(count):
    recorder = Recorder(scope := Scope())
    length = scope.symbol("axis", (0, 0), 5, 5)
    x = recorder.input((length,), np.dtype(np.uint8), (1,))
    routine = recorder.finish([x], [recorder.numbers([length * at - 7 for at in range(count)])])
    for size in (5, 300):
        (found,) = routine.run([np.zeros(size, np.uint8)])
        assert found.tolist() == [size * at - 7 for at in range(count)]
