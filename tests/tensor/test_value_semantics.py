"""Tensors behave as if every one had its own copy, and copy only when they must."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from arrays import assert_same_bits, each_dtype, normal
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import fastnorm as fn

VIEWS = [
    lambda t: t.copy(),
    lambda t: t[::-1],
    lambda t: t[: max(len(t) - 1, 1)],
    lambda t: t[:, ::2],
    lambda t: t.T,
    lambda t: t.reshape(t.shape[::-1]),
    lambda t: np.broadcast_to(t[:1], t.shape),
    lambda t: np.flipud(t),
    lambda t: np.atleast_2d(t),
    lambda t: t + 1,
    copy.copy,
    copy.deepcopy,
]


def _set_row(t, source):
    t[-1] = source[0, 0]


def _reverse(t, _):
    t[...] = t[::-1]


def _add_to_column(t, source):
    t[:, 0] += source[0, 0]


def _channel_arguments(t):
    return [np.full(t.shape[1], value) for value in (0.5, 2, 3, 1)]


# Each write as it is done to a Tensor, and to an array that nothing else holds.
WRITES = [
    *((write, write) for write in (_set_row, _reverse, _add_to_column)),
    (lambda t, source: t.__iadd__(source[:1, :1]), lambda a, source: a.__iadd__(source[:1, :1])),
    (lambda t, _: t.__isub__(t[::-1]), lambda a, _: a.__isub__(a[::-1])),
    (lambda t, _: t.__iadd__(t), lambda a, _: a.__iadd__(a)),
    (lambda t, _: np.negative(t, out=t), lambda a, _: np.negative(a, out=a)),
    (lambda t, _: t.relu_(), lambda a, _: np.maximum(a, 0, out=a)),
    (lambda t, _: t.channel_norm_(*_channel_arguments(t)), lambda a, _: np.copyto(a, (a - 0.5) / 2 * 3 + 1)),
]
picks = st.integers(0, 1000)


class AgainstAlwaysCopying(RuleBasedStateMachine):
    @initialize()
    def start(self):
        self.pairs, self.outside = [], []
        self.borrow()

    def pick(self, number):
        return self.pairs[number % len(self.pairs)]

    @rule()
    def borrow(self):
        array = normal((3, 4), seed=len(self.outside))
        self.outside.append((array, array.copy()))
        self.pairs.append((fn.Tensor(array), array.copy()))

    @rule(number=picks, view=st.sampled_from(VIEWS))
    def derive(self, number, view):
        tensor, model = self.pick(number)
        self.pairs.append((view(tensor), view(model).copy()))

    @rule(number=picks, source_number=picks, write=st.sampled_from(WRITES))
    def write(self, number, source_number, write):
        for target, source, action in zip(self.pick(number), self.pick(source_number), write):
            action(target, source)

    @rule(
        number=picks,
        export=st.sampled_from([np.asarray, np.from_dlpack, lambda t: t.numpy()[::-1][::-1], memoryview]),
    )
    def export(self, number, export):
        tensor, model = self.pick(number)
        self.outside.append((export(tensor.numpy() if export is memoryview else tensor), model.copy()))

    @rule(number=picks)
    def forget(self, number):
        if len(self.pairs) > 1:
            del self.pairs[number % len(self.pairs)]

    @invariant()
    def nothing_else_changed(self):
        for found, model in (*self.pairs, *self.outside):
            assert found.tolist() == model.tolist()


TestAgainstAlwaysCopying = AgainstAlwaysCopying.TestCase
TestAgainstAlwaysCopying.settings = settings(max_examples=150, stateful_step_count=30)

SHAPE = (2, 16, 64, 64)
ONES = np.ones(16, np.float32)
IN_PLACE = {
    "+=": lambda t: t.__iadd__(1),
    "*= itself": lambda t: t.__imul__(t),
    "item": lambda t: t.__setitem__(0, 2),
    "relu_": lambda t: t.relu_(),
    "channel_norm_": lambda t: t.channel_norm_(ONES, ONES, ONES, ONES, activation="relu"),
    "batch_norm_": lambda t: t.batch_norm_(ONES, ONES),
    "layer_norm_": lambda t: t.layer_norm_(),
    "group_norm_": lambda t: t.group_norm_(4),
    "inplace=True": fn.nn.ReLU(inplace=True),
}


def peak_bytes(action, *arguments):
    tracemalloc.start()
    try:
        action(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("write", IN_PLACE.values(), ids=IN_PLACE)
def test_a_write_copies_once_if_shared_and_never_if_alone(write):
    alone = fn.Tensor(normal(SHAPE)) * 1
    shared, address, size = alone.clone(), alone.data_ptr(), alone.numpy().nbytes
    assert shared.data_ptr() == address
    assert size <= peak_bytes(write, shared) < 1.2 * size
    assert shared.data_ptr() != address
    assert_same_bits(alone.numpy(), normal(SHAPE))
    assert peak_bytes(write, alone) < 0.2 * size
    assert alone.data_ptr() == address
    assert_same_bits(alone.numpy(), shared.numpy())


def test_views_share_memory():
    array = normal(SHAPE)
    t = fn.Tensor(array)
    for view in (t, t.clone(), t[1:2], t.transpose(0, 1, 3, 2), t.reshape(32, -1), t.detach()):
        assert np.shares_memory(view.numpy(), array) and not view.numpy().flags.writeable


def test_a_failed_write_changes_nothing():
    t = fn.Tensor([1, 2]) + 0
    for write, error in (
        (lambda: t.__iadd__(0.5), TypeError),
        (lambda: t.__iadd__(np.ones((2, 2), int)), ValueError),
        (lambda: t.__setitem__([0, 5], 7), IndexError),
        (lambda: np.add.at(t, 0, 1), TypeError),
        (lambda: np.copyto(t, 3), ValueError),
    ):
        with pytest.raises(error):
            write()
        assert t.tolist() == [1, 2]


@each_dtype
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_tensor_pickles(dtype, protocol):
    t = fn.Tensor(normal((3, 4), dtype), requires_grad=True)
    back = pickle.loads(pickle.dumps(t, protocol))
    assert_same_bits(back.numpy(), t.numpy())
    assert back.requires_grad


def test_repr_shows_values_dtype_and_gradients():
    assert repr(fn.Tensor(np.float32([1, 2]), True)) == "Tensor([1., 2.], dtype=float32, requires_grad=True)"
    assert "shape=(2000,)" in repr(fn.Tensor(np.zeros(2000)))


def test_numpy_does_what_needs_no_kernel():
    result = np.cumsum(np.sort(fn.Tensor([3, 1, 2])))
    assert isinstance(result, fn.Tensor) and result.tolist() == [1, 3, 6]
    assert np.allclose(result, [1, 3, 6]) and 3 in result and len(result) == 3


@pytest.mark.parametrize("bad", [np.ma.array([1.0]), [1j], np.array([None]), "text"], ids=repr)
def test_a_tensor_holds_only_real_numbers(bad):
    with pytest.raises(TypeError, match="Tensor: array"):
        fn.Tensor(bad)
