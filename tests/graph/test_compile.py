"""Tracing, caching, and what a compiled function promises its caller."""

import collections
import copy
import dataclasses
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import assert_same_bits, normal
from plans import assert_close, checked_plan

import fastnorm as fn
from fastnorm import nn
from fastnorm.graph.cache import MOST_PLANS

X, IMAGE = normal((3, 4)), normal((2, 4, 6, 6))
Pair = collections.namedtuple("Pair", "first second")


@fn.compile
def doubled(x):
    return x * 2


def test_a_function_is_traced_once_for_each_kind_of_call_and_the_cache_is_bounded():
    traces = []

    @fn.compile(exact=False)
    def function(x, factor=1):
        traces.append(x.shape)
        return x * factor

    for arguments in [(X,), (X + 1,), (X[:2],), (np.float64(X),), (X, 2), (X, 2.0), (X, 2), (X,)]:
        assert_same_bits(function(*arguments), arguments[0] * (*arguments, 1)[1])
    assert len(traces) == 5
    for length in range(MOST_PLANS):
        function(np.ones(length))
    function(X)
    assert len(traces) == 6 + MOST_PLANS


def test_arguments_and_results_may_be_nested():
    function = fn.compile(lambda pair, *, more: {"sum": Pair(pair.first + more["y"][0], None), "count": 2})
    result = function(Pair(X, "text"), more={"y": [X]})
    assert result["count"] == 2 and result["sum"].second is None
    assert_same_bits(result["sum"].first, X + X)
    assert type(fn.compile(np.sum)(X)) is np.float32


def test_results_share_memory_with_nothing():
    function = fn.compile(lambda x: (x, x[1:], X, y := x + 1, y, y.T, x * 1))
    x = X.copy()
    first, second = function(x), function(x)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([x, X, *first, *second], 2))


@pytest.mark.parametrize(
    "x", [X[:, ::2], X.astype(">f4"), np.broadcast_to(X[0], (3, 4)), X.view(np.matrix), X > 0], ids=range(5)
)
def test_any_array_is_an_argument(x):
    assert_close(fn.compile(lambda x: x.reshape(-1) + 1)(x), np.asarray(x).reshape(-1) + 1, 0)


def test_integer_operations_keep_numpys_types():
    def function(x, index):
        return x.argmax(1), x.sum() // 3, (x > 0).mean(), x / 2, x[index].any(1), fn.Tensor(X)[index]

    assert_close(
        fn.compile(function)(a := np.int8(X * 9), np.array([2, 0])), function(a, np.array([2, 0])), 0
    )


def _writes_to_argument(x):
    x[0] = 1


def _reads_stale_view(x):
    y = x * 2
    view = y.T
    y += 1
    return view


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, "branching"),
        (lambda x: x * float(x[0, 0]), r"float\(\)"),
        (lambda x: np.asarray(x), "np.asarray"),
        (lambda x: x[x > 0], "mask"),
        (np.sort, "numpy.sort"),
        (np.add.accumulate, "add.accumulate"),
        (lambda x: np.sum(x, where=True), "numpy.sum with where"),
        (lambda x: x.cumprod(), "cumprod"),
        (_writes_to_argument, "write into an argument"),
        (_reads_stale_view, "after a write"),
        (lambda x: (row for row in x), "generator"),
    ],
)
def test_what_cannot_be_traced_is_named(function, words):
    with pytest.raises((TypeError, AttributeError), match=f"compile: .*{words}"):
        fn.compile(function)(X)


def test_a_traced_value_is_useless_after_its_trace():
    kept = []
    fn.compile(lambda x: kept.append(x))(X)
    with pytest.raises(TypeError, match="was kept"):
        kept[0] + 1


def network():
    np.random.seed(0)
    return nn.Sequential(
        nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.LeakyReLU(), nn.Flatten(), nn.Linear(128, 3)
    )


def test_a_changed_module_never_gives_stale_results():
    model = network().eval()
    compiled = fn.compile(model)
    changes = [
        lambda: model[0].weight.__imul__(2),
        lambda: model[1].running_var.__setitem__(0, 9),
        lambda: setattr(model[4], "bias", np.ones(3, np.float32)),
        lambda: setattr(model[2], "negative_slope", 0.5),
        lambda: model.load_state_dict({key: tensor * 0.9 for key, tensor in model.state_dict().items()}),
        lambda: model.__setitem__(2, nn.SiLU()),
        lambda: model.append(nn.GELU()),
        model.train,
        model.eval,
    ]
    for change in changes:
        before = compiled(IMAGE)
        with fn.no_grad():
            change()
        assert_close(compiled(IMAGE), model(IMAGE), 1e-4)
        assert not np.allclose(compiled(IMAGE), before)


def test_a_modules_plain_array_may_be_written_to():
    class Scale(nn.Module):
        def __init__(self):
            self.gain = np.ones(4, np.float32)

        def forward(self, x):
            return x * self.gain

    compiled = fn.compile(module := Scale())
    compiled(X)
    module.gain[1] = 3
    assert_same_bits(compiled(X), module(X))


def test_a_compiled_module_in_training_keeps_running_statistics():
    ours, plain = network(), network()
    compiled = fn.compile(ours)
    compiled.explain(IMAGE)
    for step in range(3):
        assert_close(compiled(IMAGE + step), plain(IMAGE + step), 1e-4)
    assert_close(list(ours.state_dict().values()), list(plain.state_dict().values()))


def test_tensors_come_back_as_tensors_with_their_gradients():
    assert isinstance(doubled(fn.Tensor(X)), fn.Tensor)
    x, model = fn.Tensor(X, requires_grad=True), network().eval()
    doubled(x).sum().backward()
    assert_same_bits(x.grad.numpy(), np.full_like(X, 2))
    compiled = fn.compile(model)
    compiled(fn.Tensor(IMAGE)).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    with fn.no_grad():
        assert_close(compiled(fn.Tensor(IMAGE)), model(IMAGE))


def test_compiled_functions_nest_pickle_and_are_methods():
    class Holder:
        @fn.compile
        def apply(self, x):
            return doubled(x) + doubled(X)

    assert_same_bits(Holder().apply(X), X * 4)
    assert "multiply" in Holder().apply.explain(X) and checked_plan(doubled, X)
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    compiled = fn.compile(network().eval())
    assert_same_bits(compiled(IMAGE), pickle.loads(pickle.dumps(compiled))(IMAGE))


def test_one_compiled_function_serves_many_threads():
    model, inputs = (
        network().eval(),
        [normal((1 + number % 3, 4, 6, 6), seed=number) for number in range(200)],
    )
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(fn.compile(model), inputs))
    assert_close(results, list(map(fn.compile(model), inputs)), 0)


def test_a_deep_graph_needs_no_recursion():
    def chain(x):
        for _ in range(3000):
            x = (x + 1).T
        return x

    assert_same_bits(fn.compile(chain)(np.zeros((2, 2))), np.full((2, 2), 3000.0))


def running_total(x):
    first = total = x.sum()
    total += 1
    total *= x[0]
    return first, total


def changed_element(x):
    y = x * 2
    element, of_argument, place = y[0, 0], x[0, 0], y.argmax()
    element += 1
    of_argument += 1
    place /= 2
    return y, element, of_argument, place


def swapped(x):
    y = x * 2
    y[0, 0], y[0, 1] = y[0, 1], y[0, 0]
    y[1, 1] += 1
    return y


def changed_halves(x):
    y = x * 2
    left, right, corner = y[:, :2], y[:, 2:], y[0, 0, ...]
    left += 1
    right *= left
    corner -= 3
    y += 1
    return y, left, right, corner


@pytest.mark.parametrize("function", [running_total, changed_element, swapped, changed_halves])
def test_a_write_shows_in_views_and_not_in_scalars(function):
    checked_plan(function, X)


def test_a_write_to_part_of_a_tensor_leaves_the_whole_alone():
    def function(x):
        y = x * 2
        row = y[0]
        row += 1
        y[1] += 1
        return y, row

    compiled = fn.compile(function)
    for x in (X, fn.Tensor(X), X):
        assert_close(compiled(x), function(x))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_the_copy_module_copies(duplicate):
    def function(x):
        y = duplicate(x)
        y += 1
        return x, y

    checked_plan(function, X)


def test_a_keyword_may_be_called_self():
    assert_close(fn.compile(lambda self: self + 1)(self=X), X + 1)


def test_a_hashable_class_that_holds_an_array_is_named():
    weights = dataclasses.make_dataclass("Weights", ["w"], frozen=True)(X)
    with pytest.raises(TypeError, match="array or hashable, not Weights"):
        doubled(weights)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("formatting", lambda x: f"{x.sum():.2f}"),
        ("round", lambda x: round(x.sum())),
        ("a write into a plain array", lambda x: np.zeros_like(x).__setitem__(0, x[0])),
    ],
)
def test_python_that_needs_elements_is_named(name, function):
    with pytest.raises(TypeError, match=f"compile: .*{name}"):
        fn.compile(function)(X)


def test_returned_views_of_views_share_no_memory():
    def function(x):
        return list(itertools.accumulate(range(5), lambda y, _: y[::-1], initial=x * 2)) * 2

    checked_plan(function, X)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(fn.compile(function)(X), 2))
