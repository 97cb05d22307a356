"""Nothing that a compiled function reads from outside its arguments goes stale."""

import collections
import contextvars
import dataclasses
import datetime
import functools
import gc
import io
import itertools
import logging
import mmap
import multiprocessing
import operator
import os
import queue
import random
import sys
import threading
import time
import weakref
from concurrent.futures import Future
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from systems import needs_fork

import fastnorm as fn
from fastnorm import nn
from fastnorm._platform import pages
from fastnorm.graph.uncompiled import MOST_MISSES

X = np.float32([1, 2])
K, TABLE, config = 1, {"k": 1, "other": 0}, ModuleType("config")
config.k = 1


def helper(x):
    return x * K


def set_global(k):
    globals()["K"] = k


class Plain:
    k = 1

    def __call__(self, x):
        return self.scaled(x)

    def scaled(self, x):
        return x * self.k

    @property
    def global_k(self):
        return K

    @staticmethod
    def static(x):
        return helper(x)


class Layer(nn.Module):
    def forward(self, x):
        return helper(x)


class Derived(Layer):
    def forward(self, x):
        return super().forward(x)


@dataclasses.dataclass(slots=True)
class Slotted:
    k: int = 1


def setter(owner, name="k"):
    return functools.partial(setattr, owner, name)


def in_a_closure():
    k = 1

    def change(new):
        nonlocal k
        k = new

    return (lambda x: sum(x * k for _ in range(1))), change


def in_a_default():
    def function(x, k=1):
        return x * k

    return function, lambda k: setattr(function, "__defaults__", (k,))


def in_a_keyword_default():
    def function(x, *, k=1):
        return x * k

    return function, lambda k: function.__kwdefaults__.update(k=k)


def in_a_rebound_method():
    kind = type("Kind", (Plain,), {})
    return kind(), lambda k: setattr(kind, "scaled", lambda self, x: x * k)


def in_a_deep_object():
    module, inner = nn.Module(), Slotted()
    module.a = SimpleNamespace(b=[{"c": SimpleNamespace(d=(SimpleNamespace(e=inner),))}])
    return (lambda x: x * module.a.b[0]["c"].d[0].e.k), setter(inner)


def in_a_cached_result():
    settings = functools.lru_cache(Slotted)
    return (lambda x: x * settings().k), lambda k: setattr(settings(), "k", k)


def in_an_import():
    def function(x):
        from config import k

        return x * k

    return function, setter(config)


def held(make, read, change=None):
    def case():
        owner = make()
        return (lambda x: x * read(owner)), functools.partial(change, owner) if change else setter(owner)

    return case


def set_item(key):
    return lambda owner, k: owner.__setitem__(key, k)


CASES = {
    "global": lambda: (helper, set_global),
    "helper": lambda: (lambda x: Plain.static(x), set_global),
    "property": lambda: (lambda x: x * Plain().global_k, set_global),
    "module's method": lambda: (nn.Sequential(Derived()), set_global),
    "decorated": lambda: (fn.no_grad()(helper), set_global),
    "nested": lambda: (lambda x, inner=fn.compile(helper): inner(x), set_global),  # noqa: B008
    "globals()": lambda: (eval("lambda x: x * globals()['k']", own := {}), lambda k: own.update(k=k)),
    "import": in_an_import,
    "module": lambda: (lambda x: x * config.k, setter(config)),
    "entry": lambda: (lambda x: x * TABLE["k"], lambda k: TABLE.update(k=k)),
    "branch": lambda: (lambda x: x * (TABLE if x.ndim else {})["k"], lambda k: TABLE.update(k=k)),
    "environment": lambda: (lambda x: x * int(os.getenv("SCALE")), lambda k: os.environ.update(SCALE=str(k))),
    "closure": in_a_closure,
    "default": in_a_default,
    "keyword default": in_a_keyword_default,
    "self": lambda: (holder := Plain(), setter(holder)),
    "bound": lambda: ((holder := Plain()).scaled, setter(holder)),
    "rebound method": in_a_rebound_method,
    "deep": in_a_deep_object,
    "cached": in_a_cached_result,
    "slots": held(Slotted, lambda holder: holder.k),
    "spelled name": held(SimpleNamespace, lambda holder: getattr(holder, "k", 1)),
    "computed name": held(SimpleNamespace, lambda holder: getattr(holder, "K".lower())),
    "getter": held(Slotted, operator.attrgetter("k")),
    "asdict": held(Slotted, lambda holder: dataclasses.astuple(holder)[0]),
    "thread's": held(threading.local, lambda holder: holder.k),
    "function's": held(lambda: lambda: None, lambda holder: holder.k),
    "list": held(lambda: [1], sum, set_item(0)),
    "UserDict": held(collections.UserDict, lambda holder: holder["k"], set_item("k")),
    "context": held(
        lambda: contextvars.ContextVar("k"), lambda holder: holder.get(), lambda holder, k: holder.set(k)
    ),
    "array": held(lambda: np.ones(2), lambda holder: holder, set_item(...)),
    "array's sum": held(lambda: np.ones(1), lambda holder: float(holder.sum()), set_item(0)),
    "objects": held(lambda: np.array([Slotted()]), lambda a: a[0].k, lambda a, k: setattr(a[0], "k", k)),
    "bytearray": held(lambda: bytearray(1), lambda holder: holder[0], set_item(0)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_change_is_seen_and_nothing_else_makes_a_new_plan(case, monkeypatch):
    monkeypatch.setenv("SCALE", "1")
    monkeypatch.setitem(sys.modules, "config", config)
    (function, change), runs = CASES[case](), []
    compiled = fn.compile(lambda x: runs.append(1) or function(x))
    for k in (1, 3, 5):
        change(k)
        for _ in range(3):
            assert compiled(X).tolist() == [k, 2 * k]
    assert len(runs) == 3


@dataclasses.dataclass(unsafe_hash=True)
class Named:
    name: str = "same"
    k: object = dataclasses.field(default=1, compare=False)


@pytest.mark.parametrize("kind", [Plain, Named])
def test_the_attributes_of_arguments_count(kind):
    compiled, first, second = fn.compile(lambda x, a, b: x * a.k[0] + b.k[0]), kind(), kind()
    first.k, second.k = [1], [0]
    for change in (lambda: None, lambda: first.k.insert(0, 2), lambda: setattr(second, "k", [5])):
        change()
        for a, b in ((first, second), (second, first)):
            assert compiled(X, a, b).tolist() == (X * a.k[0] + b.k[0]).tolist()


def test_what_is_not_read_may_change():
    model, runs = Plain(), []
    compiled = fn.compile(lambda x: runs.append(1) or model(x) * TABLE["k"])
    for TABLE["other"] in range(4):
        model.history, model.k = compiled(X), float("2")
    assert len(runs) == 2


def test_an_attribute_may_serve_as_a_variable():
    model, runs = Plain(), []
    compiled = fn.compile(lambda x: runs.append(setattr(model, "hidden", x * 2)) or model.hidden + 1)
    assert [compiled(X * k).tolist() for k in range(4)] == [[2 * k + 1, 4 * k + 1] for k in range(4)]
    assert len(runs) == 2


def test_arguments_are_not_kept_alive():
    compiled, arguments = fn.compile(lambda x, f: f(x)), [Plain(), lambda x: x * K]
    references = [weakref.ref(argument) for argument in arguments if compiled(X, argument) is not None]
    arguments.clear()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def read_into(array):
    with open(__file__, "rb", buffering=0) as file:
        file.readinto(array[50_000:50_004].view(np.uint8))
    array[50_000:50_004] = np.clip(array[50_000:50_004], 2, 3)


WRITES = [
    lambda base: base.__setitem__(10, 7),
    lambda base: base.__setitem__(-11, 7),
    lambda base: base[::-1].__setitem__(77_777, 7),
    lambda base: np.add.at(base, [60_000], 1),
    lambda base: memoryview(base).__setitem__(40_000, 9),
    read_into,
]


@pytest.mark.parametrize("memory", ["private", "compared", "mapped"])
def test_any_write_to_a_large_array_is_seen(memory, monkeypatch, tmp_path):
    if memory == "compared":
        monkeypatch.setattr(pages, "watch", lambda start, end: None)
    base = written = np.zeros(200_000, np.int32)
    if memory == "mapped":
        base.tofile(tmp_path / "weights")
        base, written = (np.memmap(tmp_path / "weights", np.int32, mode) for mode in ("r", "r+"))
    view, runs = base[10:-10], []
    functions = [fn.compile(lambda x: runs.append(1) or x + view) for _ in range(2)]
    for write in (lambda _: None, *WRITES):
        write(written)
        for compiled in functions * 2:
            assert np.array_equal(compiled(np.zeros(1, np.int32)), view)
    assert len(runs) == 2 * (1 + len(WRITES))


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_sees_its_own_writes():
    weights = np.zeros(200_000, np.int32)
    compiled = fn.compile(lambda x: x + weights[99_999])
    compiled(X)
    if not (child := os.fork()):
        try:
            weights[99_999] = 1
            os._exit(int(compiled(X).tolist() != [2, 3]))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert compiled(X).tolist() == [1, 2]


def counting():
    calls = 0

    def count():
        nonlocal calls
        return (calls := calls + 1)

    return count


def reading_a_clock():
    def read():
        start = time.perf_counter_ns()
        while (now := time.perf_counter_ns()) == start:
            pass
        return now % 10**12

    return read


SOURCES = {
    "np.random": lambda: lambda: np.random.rand(2),
    "Generator": lambda: lambda held=[SimpleNamespace(g=np.random.default_rng(0))]: held[0].g.random(),  # noqa: B008
    "RandomState": lambda: np.random.RandomState(0).rand,
    "unseeded": lambda: lambda: np.random.default_rng().random(),
    "random": lambda: random.random,
    "Random": lambda: random.Random(0).random,
    "urandom": lambda: lambda: int.from_bytes(os.urandom(6)),
    "dropout": lambda: lambda layer=nn.Dropout(): layer(np.arange(9999.0) ** 2).sum(),  # noqa: B008
    "clock": reading_a_clock,
    "date": lambda: lambda: datetime.datetime.now().timestamp(),
    "counter": counting,
    "count": lambda: itertools.count().__next__,
    "generator": lambda: functools.partial(next, (number for number in range(99))),
}


@pytest.mark.parametrize("source", SOURCES)
def test_what_differs_at_every_call_is_fresh(source):
    draw = SOURCES[source]()
    compiled = fn.compile(lambda x: x + draw())
    assert len({compiled(np.zeros(2)).tobytes() for _ in range(30)}) == 30


def test_a_file_is_read_again(tmp_path):
    compiled = fn.compile(lambda x: x * np.load(tmp_path / "k.npy"))
    for k in (1, 2, 3):
        np.save(tmp_path / "k.npy", k)
        assert compiled(X).tolist() == [k, 2 * k]


def test_draws_are_those_of_the_function_itself_and_are_named():
    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    compiled = fn.compile(lambda x: x + ours.random(2))
    for _ in range(40):
        assert compiled(X).tolist() == (X + theirs.random(2)).tolist()
    assert compiled.explain(X).endswith("the function draws random numbers")
    with pytest.raises(TypeError, match="draws random numbers"):
        compiled.stablehlo(X)


@pytest.mark.skipif(sys.getprofile() is not None, reason="a profiler has the hook that tells")
def test_a_seed_a_log_and_an_unread_clock_leave_the_plan_alone():
    runs = []

    @fn.compile
    def function(x):
        runs.append(time.time() if x.ndim > 1 else 0)
        logging.getLogger("compiled").warning("tracing")
        return x + np.random.default_rng(0).random(2)

    assert len({function(X).tobytes() for _ in range(3)}) == len(runs) == 1


def test_a_profiler_keeps_its_hook():
    compiled, before, events = fn.compile(lambda x: x + time.perf_counter()), sys.getprofile(), []
    sys.setprofile(hook := lambda *event: events.append(event[1]))
    try:
        assert compiled(X)[0] != compiled(X)[0] or compiled.explain(X).endswith("random numbers")
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(before)


def test_a_value_that_keeps_changing_pauses_compiling_until_it_settles():
    model, kinds = Plain(), []
    compiled = fn.compile(lambda x: kinds.append(type(x)) or (model(x), x))
    for model.k in range(100):
        scaled, same = compiled(X)
        assert scaled.tolist() == (X * model.k).tolist() and not np.shares_memory(same, X)
    assert len(kinds) - kinds.count(np.ndarray) < 2 * MOST_MISSES
    for _ in range(300):
        compiled(X)
    kinds.clear()
    assert compiled(X)[0].tolist() == [99, 198] and not kinds


@pytest.mark.parametrize("way", ["argument", "parameter", "embedding", "constant", "module"])
def test_a_call_that_records_gradients_has_its_side_effects_once(way):
    linear, table, starts = nn.Linear(2, 2), nn.Embedding(3, 2), []

    class Shift(nn.Module):
        def forward(self, x):
            return x + self.shift

    (shift := Shift()).shift = linear.bias
    function, x = {
        "module": (shift, X),
        "argument": (linear, fn.Tensor(X)),
        "parameter": (lambda x: x * linear.bias, X),
        "embedding": (table, np.array([1])),
        "constant": (lambda x: x + linear(fn.Tensor(X)), X),
    }[way]
    compiled = fn.compile(lambda x: starts.append(1) or function(x))
    assert [compiled(x).requires_grad and len(starts) for _ in range(3)] == [1, 2, 3]
    linear.weight.requires_grad = linear.bias.requires_grad = False
    table.eval()
    for _ in range(3):
        compiled(x)
    assert len(starts) == 4


def hidden_states():
    event, future, shared = threading.Event(), Future(), multiprocessing.Value("d", 1)
    memory, text, plain, gains = mmap.mmap(-1, 8), io.StringIO("1"), Plain(), [1]
    ufunc, vocabulary = np.frompyfunc(lambda a: a * gains[0], 1, 1), dict.fromkeys(range(500), 1)
    records = [{"k": 1}, {"k": 2}]
    return {
        "event": (event.is_set, event.set),
        "future": (future.done, lambda: future.set_result(1)),
        "shared value": (lambda: shared.value, lambda: setattr(shared, "value", 3)),
        "mmap": (lambda: memory[0], lambda: memory.write(b"3")),
        "StringIO": (lambda: int(text.getvalue()), lambda: text.write("3")),
        "format": (lambda: int("{.k}".format(plain)), lambda: setattr(plain, "k", 3)),  # noqa: UP032
        "frompyfunc": (lambda: ufunc(2), lambda: gains.insert(0, 3)),
        "large dict": (lambda: sum(vocabulary.values()), lambda: vocabulary.update({7: 3})),
        "item of a list": (lambda: records[0]["k"], records.reverse),
    }


@pytest.mark.parametrize("name", hidden_states())
def test_state_that_no_attribute_in_the_code_names(name):
    read, change = hidden_states()[name]
    compiled, before = fn.compile(lambda x: x * read()), read()
    for _ in range(3):
        assert compiled(X)[0] == before
    change()
    assert compiled(X)[0] == read() != before


def test_a_queue_and_the_presence_of_a_file(tmp_path):
    waiting, path = queue.SimpleQueue(), str(tmp_path / "flag")
    taking, looking = fn.compile(lambda x: x * waiting.get()), fn.compile(lambda x: x * os.path.exists(path))
    for number in range(3):
        waiting.put(number)
        assert taking(X)[0] == number
    assert looking(X)[0] == 0
    os.mkdir(path)
    assert looking(X)[0] == 1


@pytest.fixture
def drawing_thread():
    """It draws once whenever the first of two locks is released, and then releases the second."""
    asked, done, stop = threading.Lock(), threading.Lock(), []

    def draw():
        while asked.acquire() and not stop:
            np.random.rand()
            done.release()

    asked.acquire(), done.acquire()
    (thread := threading.Thread(target=draw)).start()
    yield asked, done
    stop.append(True), asked.release(), thread.join()


def test_another_threads_draws_are_not_the_functions(drawing_thread):
    asked, done = drawing_thread

    def doubled(x):
        asked.release(), done.acquire()
        return x * 2

    assert "one call only" not in fn.compile(doubled).explain(X)


def test_own_draws_are_fresh_beside_another_thread(drawing_thread):
    dropout, ones = nn.Dropout(), np.ones((64, 2), np.float32)
    for draw in (
        lambda: np.random.rand(64),
        lambda: [random.random()],
        lambda: dropout(ones),
        lambda: nn.Linear(2, 2).weight.numpy(),
    ):
        compiled = fn.compile(lambda x, draw=draw: x[0] * np.asarray(draw()))
        assert not np.array_equal(compiled(X), compiled(X))
