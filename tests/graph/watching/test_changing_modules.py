"""A compiled function follows whatever it read of Modules and Tensors, however it reached them."""

import copy
import dataclasses
import functools
import gc
import logging
import pickle
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from arrays import assert_same_bits, normal
from plans import assert_close
from programs import ROUNDS, SEED

import fastnorm as fn
from fastnorm import nn

X, IMAGE = normal((3, 4)), normal((2, 4, 5, 5))


class Helper:
    def __init__(self, k=1):
        self.k = k

    def __call__(self, x):
        return x * self.k

    def add(self, x):
        self.k = self.k + x


@dataclasses.dataclass(slots=True)
class Slotted:
    k: object = 1


def new_network():
    class Network(nn.Module):
        offset = 0.5

        def __init__(self):
            self.body = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.LeakyReLU())
            self.head, self.norm = nn.Linear(4, 4, bias=False), nn.LayerNorm(4)
            self.scale, self.gain, self.shift = 2.0, np.ones(4, np.float32), fn.Tensor(X[0])
            self.steps, self.table = [1.0], {"rows": [np.zeros(4, np.float32)]}
            self.extras, self.config = [nn.Linear(4, 4)], SimpleNamespace(power=1)
            self.options = nn.Module()
            self.options.flips = False

        @property
        def factor(self):
            return self.scale * sum(self.steps)

        def forward(self, x):
            y = self.head.forward(self.body(x).mean((2, 3)))
            for layer in self.extras:
                y = y + layer(y)
            y = self.norm(y) * self.gain + self.shift.numpy() + self.table["rows"][0] + self.offset
            y = y[::-1] if self.options.flips else y
            return y**self.config.power * self.factor + getattr(self, "late", 0) + self.training

    return Network()


def changes(model, rng):
    number, row = float(rng.uniform(0.5, 1.5)), rng.uniform(0.5, 1.5, 4).astype(np.float32)
    tensors = [*model.parameters(), model.shift, model.body[1].running_mean, model.extras[0].weight]
    tensor = tensors[rng.integers(len(tensors))]
    return [
        lambda: tensor.__imul__(number),
        lambda: tensor.__setitem__(0, number),
        lambda: np.abs(tensor - number, out=tensor),
        lambda: model.load_state_dict({key: tensor * number for key, tensor in model.state_dict().items()}),
        lambda: setattr(model.head, "bias", None if model.head.bias is not None else fn.Tensor(row)),
        lambda: setattr(model.norm, "weight", row),
        lambda: setattr(model.norm, "eps", number),
        lambda: setattr(model.body[0], "padding_mode", str(rng.choice(["zeros", "reflect", "circular"]))),
        lambda: setattr(model.body[1], "momentum", number / 2),
        lambda: setattr(model, "head", nn.Linear(4, 4)),
        lambda: setattr(model, "scale", number),
        lambda: vars(model).update(scale=number),
        lambda: setattr(type(model), "offset", number),
        lambda: delattr(model, "late") if hasattr(model, "late") else setattr(model, "late", number),
        lambda: setattr(model.options, "flips", not model.options.flips),
        lambda: setattr(model.config, "power", 3 - model.config.power),
        lambda: model.gain.__imul__(row),
        lambda: model.steps.append(number),
        lambda: model.steps.__setitem__(0, number),
        lambda: model.table["rows"][0].__iadd__(row),
        lambda: model.table.update(rows=[row]),
        lambda: model.extras.insert(0, nn.Linear(4, 4)),
        lambda: model.body.__setitem__(2, [nn.SiLU(), nn.ReLU(), nn.LeakyReLU(number)][rng.integers(3)]),
        lambda: model.body.append(nn.GELU()),
        lambda: model.train(not model.training),
        lambda: model.body[1].train(not model.body[1].training),
        lambda: None,
    ]


def as_method(model):
    type(model).forward = fn.compile(type(model).forward)
    return model


WAYS = {
    "module": fn.compile,
    "exact": lambda model: fn.compile(model, exact=True),
    "bound method": lambda model: fn.compile(model.forward),
    "closure": lambda model: fn.compile(lambda x: type(model).forward(model, x)),
    "argument": lambda model: lambda x, f=fn.compile(lambda x, held: held[0].forward(x)): f(x, [model]),  # noqa: B008
    "decorator": as_method,
}


@pytest.mark.parametrize("way", WAYS)
def test_random_changes_between_calls(way):
    for number in range(max(1, round(ROUNDS))):
        seed = [SEED, number, *way.encode()]
        twins = []
        for _ in range(2):
            np.random.seed(seed)
            twins.append(new_network().eval())
        compiled, rng = WAYS[way](twins[0]), np.random.default_rng(seed)
        count = len(changes(twins[0], rng))
        for step, choice in enumerate([*rng.permutation(count), *rng.integers(count, size=10)]):
            for model in twins:
                np.random.seed([*seed, step])
                with fn.no_grad():
                    changes(model, np.random.default_rng([*seed, step]))[choice]()
            x, label = IMAGE + np.float32(step % 3), f"seed {seed}, step {step}, change {choice}"
            assert_close(compiled(x), twins[1](x), 1e-3, label)
            assert_close(*(list(model.state_dict().values()) for model in twins), 1e-4, label)


def test_a_tensor_is_watched_through_its_borrowed_array_its_grad_and_its_mark():
    array = X[0].copy()
    borrowed, w = fn.Tensor(array), fn.Tensor(X[1], requires_grad=True)

    def function(x):
        return x * borrowed + (0 if w.grad is None else w.grad) + w.requires_grad

    compiled = fn.compile(function)
    backward = lambda: (w * w).sum().backward()  # noqa: E731
    for change in (lambda: array.fill(3), backward, backward, lambda: setattr(w, "requires_grad", False)):
        before = compiled(X)
        change()
        assert_same_bits(fn.Tensor(compiled(X)).numpy(), function(X).numpy())
        assert not np.allclose(compiled(X), before)


def test_a_tensor_that_a_trace_made_and_kept_is_watched():
    kept = {}
    compiled = fn.compile(lambda x: x + kept.setdefault("t", fn.Tensor(X) * 1))
    compiled(X)
    kept["t"] *= 2
    assert_close(compiled(X), X * 3)


def test_writes_to_tensors_and_modules_happen_at_every_call():
    module = nn.Module()
    module.calls, module.total, module.log = 0, fn.Tensor(np.zeros(())), []

    @fn.compile
    def function(x):
        module.calls += 1
        module.total += 2
        module.log.append(x.shape)
        return x * module.calls

    assert [function(np.ones(1)).item() for _ in range(3)] == [1, 2, 3]
    assert (module.total.item(), len(module.log)) == (6, 3)


def test_what_was_not_read_may_change_without_a_new_trace():
    traces, layer = [], nn.Linear(4, 2)
    layer.history = []
    compiled = fn.compile(lambda x: traces.append(1) or layer(x) + fn.Tensor(X)[0, :2].numpy())
    for _ in range(3):
        with fn.no_grad():
            layer.history.append(compiled(X))
    assert len(traces) == 1


@pytest.mark.parametrize(
    "keep",
    [
        lambda self, x: setattr(self, "total", self.total + x),
        lambda self, x: setattr(self, "total", (1, [x])),
        lambda self, x: self.items.append(x * 2),
        lambda self, x: self.named["lists"].append({"x": x}),
        lambda self, x: self.named.update(last=x),
        lambda self, x: setattr(self, "out", SimpleNamespace(h=x * 2)),
        lambda self, x: setattr(self, "out", Slotted(SimpleNamespace(a=SimpleNamespace(b=[x])))),
        lambda self, x: setattr(self, "out", functools.partial(np.add, x)),
        lambda self, x: setattr(self, "out", late := Helper()) or setattr(late, "k", x),
        lambda self, x: setattr(self, "total", late := []) or late.append(x),
        lambda self, x: self.items.append(Helper(x)),
    ],
)
def test_no_traced_value_stays_in_a_module(keep):
    module = nn.Module()
    module.total, module.items, module.named = 0, [1], {"lists": []}
    before = copy.deepcopy(module).__getstate__()
    with pytest.raises(TypeError, match=r"compile: Module\.\w+ cannot keep a traced value"):
        fn.compile(lambda x: keep(module, x) or x)(X)
    assert module.__getstate__() == before


@pytest.mark.parametrize("base", [nn.Module, object])
def test_each_instance_is_traced_once_and_can_be_freed(base):
    traces = []

    class Scale(base):
        @fn.compile
        def forward(self, x):
            traces.append(self.scale)
            return x * self.scale

    instances = [Scale() for _ in range(40)]
    for number, instance in enumerate(instances):
        instance.scale = number
    for instance in instances * 3:
        assert_same_bits(instance.forward(X), X * instance.scale)
    assert traces == list(range(40))
    reference = weakref.ref(instances.pop(0))
    gc.collect()
    assert reference() is None


def test_plans_stay_out_of_a_modules_pickle():
    layer = nn.Linear(4, 2)
    before = pickle.dumps(layer)
    fn.compile(nn.Linear.forward)(layer, X)
    assert pickle.dumps(layer) == before


def holders():
    """For each way of holding a number: a Module's attribute, the owner of `k`, and a use of the two."""
    helper, slotted, base = Helper(), Slotted(), type("Base", (), {"k": 1})
    table, inner = type("Table", (dict,), {})(), SimpleNamespace(k=1)
    table.k, shared = 1, SimpleNamespace(inner=inner)
    call, read = (lambda held, x: held(x)), (lambda held, x: x * held.k)
    return {
        "callable": (helper, helper, call),
        "method": (helper.__call__, helper, call),
        "partial": (functools.partial(Helper.__call__, helper), helper, call),
        "compiled": (fn.compile(helper), helper, call),
        "slots": (slotted, slotted, read),
        "class attribute": (type("Config", (base,), {})(), base, read),
        "class": (base, base, read),
        "module's class": (
            type("Net", (base, nn.Module), {})(),
            base,
            lambda held, x: held.train and x * type(held).k,
        ),
        "dict subclass": (table, table, read),
        "shared": ([SimpleNamespace(deep=shared), shared], inner, lambda held, x: x * held[1].inner.k),
    }


@pytest.mark.parametrize("way", holders())
def test_helpers_and_configs_are_watched_and_keep_no_traced_value(way):
    module, traces = nn.Module(), []
    module.held, owner, use = holders()[way]
    compiled = fn.compile(lambda x: traces.append(1) or use(module.held, x))
    for owner.k in (1, 1, 3, 3):
        assert_same_bits(compiled(X), X * owner.k)
    assert len(traces) == 2
    with pytest.raises(TypeError, match="cannot keep a traced value"):
        fn.compile(lambda x: (use(module.held, x), Helper.add(owner, x)))(X)
    assert owner.k == 3


def test_the_arguments_of_a_partial_are_watched():
    module = nn.Module()
    module.scale = functools.partial(lambda a, x, k: a * x * k, np.ones(4, np.float32), k=1)
    compiled = fn.compile(lambda x: module.scale(x))
    for change in (
        lambda: None,
        lambda: module.scale.args[0].fill(2),
        lambda: module.scale.keywords.update(k=4),
    ):
        change()
        assert_same_bits(compiled(X), module.scale(X))


def test_caches_in_what_a_module_holds_cause_no_new_trace():
    module, traces = nn.Module(), []
    module.held = fn.compile(np.tanh), fn.PreparedConv2d(normal((4, 4, 1, 1))), logging.getLogger("held")
    compiled = fn.compile(lambda x: traces.append(1) or module.held[0](module.held[1](x)))
    for size in range(1, 5):
        compiled(IMAGE)
        module.held[0](module.held[1](IMAGE[:, :, :size]))
    assert len(traces) == 1
