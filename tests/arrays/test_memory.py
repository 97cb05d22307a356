"""Where arrays lie in memory."""

import itertools

import numpy as np

from fastnorm.arrays.memory import overlaps, sizes_around


def test_overlaps_answers_as_numpy_does():
    whole = np.zeros((4, 6), np.float32)
    keys = slice(None), slice(2), slice(2, None), slice(None, None, -2), slice(1, 1), 3
    views = [whole[*key, ...] for key in itertools.product(keys, repeat=2)]
    for a, b in itertools.product([*views, np.broadcast_to(whole[1], (3, 6)), whole.copy()], repeat=2):
        assert overlaps(a, None, b) == np.may_share_memory(a, b)


def test_sizes_around_skip_axes_of_length_one():
    assert sizes_around((2, 3, 1, 5, 7), (0, 1, 2, 3, 4), (1, 3)) == (2, 7)
    assert sizes_around((2, 3, 4, 5, 7), (0, 1, 2, 3, 4), (1, 3)) is None
    assert sizes_around((2, 1, 4), (2, 1, 0), (1,)) == (8, 1)
