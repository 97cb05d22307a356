"""The optimizers against float64, and their groups and state."""

import copy
import pickle

import numpy as np
import oracles
import pytest
from arrays import FLOAT64, assert_same_bits, assert_within, channels_last, each_dtype, last_place, normal

import fastnorm as fn
from fastnorm import optim

SHAPE = (5, 7, 3, 3)
CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
    ("AdamW", {"weight_decay": 0.1}),
]
each_case = pytest.mark.parametrize(("name", "options"), CASES)


def parameter(dtype=np.float32):
    return fn.Tensor(normal(SHAPE, dtype), requires_grad=True)


def descend(optimizer, seeds):
    (tensor,), grads = optimizer.param_groups[0]["params"], []
    for seed in seeds:
        grads.append(channels_last(normal(SHAPE, tensor.dtype, seed)))
        tensor.grad = grads[-1]
        optimizer.step()
    return tensor.numpy(), grads


@each_dtype
@each_case
def test_five_steps(dtype, name, options):
    found, grads = descend(getattr(optim, name)([parameter(dtype)], 0.05, **options), range(5))
    oracle, kind = (oracles.sgd, ()) if name == "SGD" else (oracles.adam, (name == "AdamW",))
    exact = oracle(normal(SHAPE, dtype), grads, 0.05, *kind, **options)
    assert found.dtype == dtype and found.flags.c_contiguous
    assert_within(found, exact, (1e-13 if dtype == FLOAT64 else 2e-6) + 3 * last_place(1 + abs(exact), dtype))


@each_case
def test_training_resumes_from_a_state_dict_or_a_pickle(name, options):
    first = getattr(optim, name)([parameter()], 0.05, **options)
    halfway, _ = descend(first, range(2))
    state, pickled = first.state_dict(), pickle.dumps(first)
    expected, _ = descend(first, range(2, 4))
    second = getattr(optim, name)([fn.Tensor(halfway, requires_grad=True)])
    second.load_state_dict(state)
    for resumed in (second, pickle.loads(pickled)):
        assert_same_bits(descend(resumed, range(2, 4))[0], expected)
    assert b"fastnorm.optim._" not in pickled


def test_a_step_is_in_place_only_where_nothing_else_sees_it():
    array = normal(SHAPE)
    optimizer = optim.SGD([tensor := fn.Tensor(array, requires_grad=True)], 1)
    seen, _ = descend(optimizer, [0])
    kept = seen.copy()
    descend(optimizer, [1])
    address = tensor.data_ptr()
    descend(optimizer, [2])
    assert tensor.data_ptr() == address
    assert_same_bits(seen, kept)
    assert_same_bits(array, normal(SHAPE))


def test_layers_and_plans_see_a_step():
    layer, x = fn.nn.Conv2d(3, 4, 3), normal((2, 3, 6, 6))
    compiled, optimizer = fn.compile(layer), optim.Adam(layer.named_parameters(), 0.1)
    for _ in range(3):
        compiled(x)
        optimizer.step(lambda: layer(fn.Tensor(x)).sum().backward())
        for function in (layer, compiled):
            assert_within(function(x), fn.conv2d(x, *layer.state_dict().values()), 1e-5)
    assert optimizer.state_dict()["param_groups"][0]["param_names"] == ["weight", "bias"]


def test_groups_have_their_own_options_and_a_parameter_without_a_gradient_stays():
    a, b, c = (fn.Tensor(np.ones(()), requires_grad=True) for _ in range(3))
    optimizer = optim.SGD([{"params": a, "lr": 0.5}, {"params": [b, c]}], 0.25, weight_decay=1)
    (a + b).backward()
    optimizer.step()
    optimizer.param_groups[1]["lr"] = 1
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert [tensor.item() for tensor in (a, b, c)] == [0, 0, 1] and c.grad is None
    optimizer.zero_grad()
    assert a.grad is None


def test_tensors_are_keys_by_identity():
    a, b = parameter(), parameter()
    assert {a: 1, b: 2}[b] == 2 and a.clone() not in {a}


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda p: optim.SGD([]), ValueError),
        (lambda p: optim.SGD(p), TypeError),
        (lambda p: optim.SGD({p}), TypeError),
        (lambda p: optim.SGD([p.numpy()]), TypeError),
        (lambda p: optim.SGD([p * 2]), ValueError),
        (lambda p: optim.SGD([{"params": [p]}, {"params": [p]}]), ValueError),
        (lambda p: optim.SGD([p], -1), ValueError),
        (lambda p: optim.SGD([p], nesterov=True), ValueError),
        (lambda p: optim.Adam([p], betas=(0.9, 1)), ValueError),
        (lambda p: optim.Adam([{"params": [p], "lr": float("nan")}]), ValueError),
        (lambda p: optim.AdamW([p], differentiable=True), ValueError),
    ],
)
def test_bad_arguments(make, error):
    with pytest.raises(error, match=r"^(SGD|Adam|AdamW): "):
        make(parameter())


def test_a_wrong_state_dict_loads_nothing():
    optimizer = optim.Adam([parameter()])
    descend(optimizer, [0])
    good = optimizer.state_dict()
    for spoil in (
        lambda state: state["state"][0].update(exp_avg=np.zeros(3)),
        lambda state: state["state"][0].pop("step"),
        lambda state: state["param_groups"][0]["params"].append(1),
        lambda state: state.pop("state"),
    ):
        spoil(state := copy.deepcopy(good))
        state["param_groups"][0]["lr"] = 7
        with pytest.raises(ValueError, match="load_state_dict"):
            optimizer.load_state_dict(state)
    assert optimizer.state_dict()["param_groups"] == good["param_groups"]


def test_a_subclass_needs_only_its_step():
    class Signs(optim.Optimizer):
        def step(self):
            with fn.no_grad():
                for tensor in self.param_groups[0]["params"]:
                    tensor -= self.param_groups[0]["lr"] * np.sign(tensor.grad)

    optimizer = Signs([parameter()], {"lr": 2})
    optimizer.load_state_dict(optimizer.state_dict())
    found, (grad,) = descend(optimizer, [0])
    assert_same_bits(found, normal(SHAPE) - 2 * np.sign(grad))


def test_a_subclass_gets_its_own_state_back():
    source, target = (optim.Optimizer([parameter()], {}) for _ in range(2))
    kept = {"step": 3, "phase": "warm", "rows": np.arange(2), "mean": parameter()}
    source.state[source.param_groups[0]["params"][0]] = kept
    target.load_state_dict(saved := source.state_dict())
    saved["state"][0]["rows"] += 1
    (found,) = target.state.values()
    assert list(map(type, found.values())) == [int, str, np.ndarray, fn.Tensor]
    assert (found["step"], found["phase"], found["rows"].tolist()) == (3, "warm", [0, 1])
