"""Random NumPy programs, compiled against uncompiled."""

import itertools

import numpy as np
import pytest
from arrays import assert_same_bits, assert_within
from programs import LARGE, MEDIUM, ROUNDS, SEED, Program, is_float, values_of

import fastnorm as fn

# Whether a reshape is a view depends on the memory order, so a trace refuses to guess.
REFUSALS = "read after a write", "write into an argument"
SIZES = {"tiny": (None, 240), "medium": (MEDIUM, 100), "large": (LARGE, 20)}


def seeds(count, *labels):
    return [[SEED, number, *"".join(labels).encode()] for number in range(max(1, round(count * ROUNDS)))]


def owner(array):
    return owner(array.base) if isinstance(array.base, np.ndarray) else array


def check_memory(program, results, earlier, expected):
    for name, result, reference in zip(program.results, results, expected):
        if isinstance(result, np.ndarray):
            assert result.flags.writeable and result.flags.aligned, name
            assert result.transpose(np.argsort(result.strides)).flags.f_contiguous, f"{name} is not dense"
            assert owner(result).nbytes == result.nbytes, f"{name} holds more memory than its own"
            is_copy = any(line.startswith(f"{name} =") and line.endswith(".copy()") for line in program.lines)
            if is_copy and isinstance(reference, np.ndarray):
                assert result.flags.c_contiguous == reference.flags.c_contiguous, name
    given = [*program.arguments, *program.constants.values(), *earlier]
    for first, second in [*itertools.combinations(results, 2), *itertools.product(results, given)]:
        assert not np.may_share_memory(values_of(first), values_of(second))


def check_values(program, results, expected, exact):
    for name, result, reference in zip(program.results, results, expected, strict=True):
        assert (result.dtype, result.shape) == (reference.dtype, reference.shape), name
        result, reference = values_of(result), values_of(reference)
        if is_float(reference) and any("clip(" in line for line in program.lines):
            # Whether NumPy clips -0 to a bound of 0 depends on the dtype and on the kind of bound.
            result, reference = (np.where(x == 0, abs(x), x) for x in (result, reference))
        if exact or not is_float(reference):
            assert_same_bits(result, reference, name)
        else:
            assert_within(result, reference.astype(float), program.tolerance(name), name)


def has_compiled_types(program, results):
    if any(isinstance(value, fn.Tensor) for value in program.arguments):
        return all(type(value) is fn.Tensor for value in results)
    return all(type(value) is (np.ndarray if value.ndim else value.dtype.type) for value in results)


def check_results(program, exact):
    expected = program.function(*program.arguments)
    given = [values_of(value) for value in (*program.arguments, *program.constants.values())]
    copies, compiled = [value.copy() for value in given], fn.compile(program.function, exact)
    fn.set_num_threads(1)
    first = compiled(*program.arguments)
    fn.set_num_threads(3)
    second = compiled(*program.arguments)
    assert has_compiled_types(program, first)
    check_values(program, first, expected, exact)
    check_values(program, second, first, exact=True)
    check_memory(program, second, first, expected)
    for array, copy in zip(given, copies):
        assert_same_bits(array, copy, "an argument or a constant")


def gradients(program, function):
    marked = [
        value for value in (*program.arguments, *program.constants.values()) if isinstance(value, fn.Tensor)
    ]
    for tensor in marked:
        tensor.grad = None
    results = function(*program.arguments)
    losses = [(value.astype(float) ** 2).sum() for value in results if getattr(value, "requires_grad", False)]
    if losses:
        sum(losses).backward()
    return results, [value.grad for value in marked]


def check_gradients(program, exact):
    expected, expected_grads = gradients(program, program.function)
    compiled = fn.compile(program.function, exact)
    with fn.no_grad():
        check_values(program, compiled(*program.arguments), expected, exact)
    results, grads = gradients(program, compiled)
    check_values(program, results, expected, exact)
    has_own_types = list(map(type, results)) == list(map(type, expected))
    records = any(getattr(value, "requires_grad", False) for value in expected)
    assert has_own_types or (not records and has_compiled_types(program, results))
    assert [grad is None for grad in grads] == [grad is None for grad in expected_grads]
    for grad, reference in zip(grads, expected_grads):
        if reference is not None:
            assert_same_bits(grad.numpy(), reference.numpy(), "a gradient")


def check_all(check, programs):
    refused = []
    for (seed, program), exact in ((seeded, exact) for seeded in programs for exact in (True, False)):
        try:
            with np.errstate(all="ignore"):
                check(program, exact)
            refused.append(False)
        except (Exception, pytest.fail.Exception) as error:
            if not (isinstance(error, TypeError) and any(words in str(error) for words in REFUSALS)):
                error.add_note(f"seed {seed}, exact={exact}\n{program}")
                raise
            refused.append(True)
    assert sum(refused) <= 4 + len(refused) / 8


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("size", SIZES)
class TestRandomPrograms:
    def test_on_arrays(self, size):
        shapes, count = SIZES[size]
        check_all(check_results, ((seed, Program(seed, shapes)) for seed in seeds(count, size)))

    def test_on_arrays_and_tensors(self, size):
        shapes, count = SIZES[size]
        programs = ((seed, Program(seed, shapes, tensors=0.4)) for seed in seeds(count / 2, size, "tensors"))
        check_all(check_results, programs)

    @pytest.mark.filterwarnings("ignore:a Tensor that requires a gradient")
    def test_with_gradients(self, size):
        shapes, count = SIZES[size]
        programs = ((seed, Program(seed, shapes, 0.4, True)) for seed in seeds(count / 3, size, "gradients"))
        check_all(check_gradients, programs)
