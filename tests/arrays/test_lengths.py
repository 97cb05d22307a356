"""Free lengths against Python's integers, and Regions against NumPy's views."""

import operator

import numpy as np
import pytest

from fastnorm.arrays.lengths import Scope, same, scaled
from fastnorm.arrays.region import NeedsCopy, Region, as_region, broadcast_shapes
from fastnorm.executor.recorder import Recorder

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def program(seed, lengths):
    """Numbers made from the lengths, by steps that may branch on them."""
    rng, values = np.random.default_rng(seed), [*lengths, 1, 2, 3, 8, -1, -4]
    for _ in range(8):
        a, b = (values[at] for at in rng.integers(len(values), size=2))
        step, test, kind = ARITHMETIC[rng.integers(7)], COMPARISONS[rng.integers(6)], rng.integers(8)
        if kind == 0:
            values.append(a + 1 if test(a, b) else b * 2)
        elif kind == 1:
            values.append(scaled(abs(a), [0.5, 1.5, 0.7, 2.2][seed % 4]))
        else:
            values.append(step(a, b) if b or step in ARITHMETIC[:3] else a)
    return values


@pytest.mark.parametrize("batch", range(8))
def test_a_routine_gives_pythons_numbers_wherever_its_guards_pass(batch):
    taken = 0
    for seed in range(40 * batch, 40 * batch + 40):
        shapes = np.random.default_rng(seed).integers(1, 9, (12, 3)).tolist()
        scope, zeros = Scope(), np.zeros((), np.int8)
        lengths = [scope.symbol("axis", (0, axis), hint, 256) for axis, hint in enumerate(shapes[0])]
        recorder = Recorder(scope)
        x = recorder.input(tuple(lengths), zeros.dtype, (0, 0, 0))
        routine = recorder.finish([x], [recorder.numbers(program(seed, lengths))])
        assert routine.fits([np.broadcast_to(zeros, shapes[0])])
        for shape in shapes:
            if (found := routine.run([np.broadcast_to(zeros, shape)])) is not None:
                assert found[0].tolist() == program(seed, shape), (seed, shape)
                taken += 1
    assert taken > 4 * 40


def test_common_spellings_agree_without_a_guard():
    scope = Scope()
    batch, past, new = (scope.symbol("axis", (0, axis), 5, 256) for axis in range(3))
    guards = dict(scope.guards)
    assert (batch * (past + new) * 64) // (batch * 8) == 8 * past + 8 * new
    assert ((past - 1) // 2 + 1 - 1) // 2 + 1 == (past + 3) // 4
    assert past >= 1 and past != -1 and scaled(past, 2.0) - past == past
    assert broadcast_shapes((batch, 1, new), (past, 1)) == (batch, past, new)
    assert set(scope.guards) - set(guards) == {(">=", (((), 1 << 18), ((1,), -1)))}


SPELLINGS = [
    lambda n: (n - 1) // 2 + 1,
    lambda n: ((n + 1) // 2 + 1) // 3,
    lambda n: scaled(n, 0.7),
    lambda n: scaled(n // 2, 0.7) // 2,
    lambda n: 1000 // n,
    lambda n: n * n % 7,
]


@pytest.mark.parametrize("seed", range(40))
def test_equal_lengths_stay_equal_whatever_is_learnt_later(seed):
    rng, scope = np.random.default_rng(seed), Scope()
    lengths = [scope.symbol("axis", (0, axis), 24, 256) for axis in range(4)]
    made = [(spelling, length, spelling(length)) for spelling in SPELLINGS for length in lengths]
    pool, equal = [*lengths, 24, *(result for *_, result in made)], []
    for _ in range(5):
        a = pool[rng.integers(len(pool))]
        alike = [length for length in pool if scope.value(length) == scope.value(a)] + [scope.value(a)]
        equal.append((a, alike[rng.integers(len(alike))]))
        assert same(*equal[-1])
        with scope.cautious():
            assert all(a == b for a, b in equal)
            assert all(spelling(length) == before for spelling, length, before in made)


def test_products_do_not_grow_without_bound():
    scope = Scope()
    lengths = [scope.symbol("axis", (0, axis), 1, 256) for axis in range(8)]
    total, nested = sum(lengths) - 7, lengths[0]
    for _ in range(40):
        nested = (nested * nested + 2) // 3
    for _ in range(40):
        total *= total
    assert scope.value(total) == scope.value(nested) == 1 and nested > 0


@pytest.mark.parametrize("seed", range(20))
def test_a_region_has_numpys_views(seed):
    rng = np.random.default_rng(seed)
    for _ in range(30):
        memory = np.arange(720, dtype=np.int32)
        array, region = memory.reshape(4, 6, 5, 6), as_region(memory).reshape(4, -1, 5, 6)
        for _ in range(3):
            axes = rng.permutation(array.ndim).tolist() if rng.integers(2) else list(range(array.ndim))
            ends = [None, None, None, *range(-7, 8, 2)]
            key = tuple(
                slice(*rng.choice(ends, 2), rng.choice([1, 1, 2, -1, -2])) if rng.integers(2) else slice(None)
                for _ in axes
            )
            array, region = array.transpose(axes)[key], region.transpose(axes)[key]
            if not array.size:
                break
            shape = (-1, *array.shape[2:]) if rng.integers(2) else (*array.shape[:-1], 1, -1)
            if not np.shares_memory(array.reshape(shape), memory):
                with pytest.raises(NeedsCopy):
                    region.reshape(shape)
                break
            array, region = array.reshape(shape), region.reshape(shape)
        assert isinstance(region, Region) and region.shape == array.shape
        if array.size:
            seen = np.ndarray(region.shape, region.dtype, memory, region.offset, region.strides)
            np.testing.assert_array_equal(seen, array)
