"""The limit counts all that a call holds, and a refusal does not follow the calls before it."""

import pickle
import sys

import numpy as np
import pytest
from arrays import normal
from onnx_files import model_of

import fastnorm as fn
from fastnorm._platform.linux import cgroup_memory_limits
from fastnorm._platform.processors import system

LIMIT = 1 << 20


def load(*arguments, limit=LIMIT, **weights):
    return fn.onnx.load(model_of(*arguments, **weights).SerializeToString(), memory_limit=limit)


@pytest.mark.parametrize("method", ["run", "explain", "profile"])
def test_what_a_stage_carries_on_counts(method):
    body = """
        a = Floor(x)  most = ReduceMax(a)  whole = Cast<to=7>(most)
        count = Add(whole, n)  b = Expand(most, count)  y = Add(a, b)
    """
    engine = load("(float[a] x, int64[1] n) => (float y)", body)._engine

    def call(length):
        feed = {"x": np.zeros(length, np.float32), "n": np.array([length])}
        return engine.run(None, feed) if method == "run" else getattr(engine, method)(feed)

    for _ in range(2):
        with pytest.raises(MemoryError, match="memory_limit"):
            call(LIMIT // 6)
        assert call(LIMIT // 10)


def test_copies_of_inputs_count_together_and_beside_the_run():
    signature, x = "(float[n] x, float[n] z) => (float y)", np.broadcast_to(np.float32(1), LIMIT // 6)
    model = load(signature, "a = ReduceSum(x)  b = ReduceSum(z)  y = Add(a, b)")
    assert model(x, x.copy()) == 2 * x.size
    for refusing, z in [(model, x), (load(signature, "y = Add(x, z)"), x.copy())]:
        with pytest.raises(MemoryError, match="memory_limit"):
            refusing(x, z)


@pytest.mark.parametrize("lengths", [(6, 800), (800, 6)])
def test_views_and_fused_values_take_no_room(lengths):
    body = "t = Transpose(x)  a = Sub(x, t)  b = Abs(a)  y = Greater(b, one)"
    model = load("(float[n, 1] x) => (bool y)", body, one=np.float32(1))
    for x in (normal((length, 1)) for length in lengths):
        np.testing.assert_array_equal(model(x), abs(x - x.T) > 1)


@pytest.mark.parametrize("lengths", [(6, 800), (800, 6)])
def test_a_branch_too_large_to_run_need_not_be_taken(lengths):
    body = """y = If<
        then_branch = a () => (float p) { t = Transpose(x) u = MatMul(x, t) v = Softmax(u)
            w = Mul(v, u) p = MatMul(w, x) },
        else_branch = b () => (float q) { q = Neg(x) }
    >(c)"""
    model = load("(float[n, 1] x, bool c) => (float y)", body)
    for x in (normal((length, 1)) for length in lengths):
        np.testing.assert_array_equal(model(x, np.array(False)), -x)
    with pytest.raises(MemoryError, match="memory_limit"):
        model(normal((800, 1)), np.array(True))


def test_other_plans_are_dropped_to_make_room():
    body = "a = Range(start, end, step)  table = Add(a, x)  y = Neg(z)"
    ends = {"start": 0, "end": LIMIT // 20, "step": 1}
    model = load("(int64[1] x, float[n] z) => (int64 table, float y)", body, **ends)
    feed = {"x": np.array([1]), "z": normal(3)}
    model.run(["table"], feed)
    assert model._engine.budget.left() < 0.7 * LIMIT
    feed["z"] = normal(LIMIT // 5)
    np.testing.assert_array_equal(model.run(["y"], feed)[0], -feed["z"])


def test_the_rows_that_top_k_sorts_count():
    model = load("(int64[n] x) => (int64[] y)", "y, places = TopK(x, k)", k=[2])
    assert model(np.arange(9)).tolist() == [8, 7]
    with pytest.raises(MemoryError, match="memory_limit"):
        model(np.arange(LIMIT // 8))


def test_the_default_follows_the_process_and_a_given_limit_stays(monkeypatch):
    signature, x = "(float[n] x) => (float y)", normal(LIMIT)
    pickles = [pickle.dumps(load(signature, "y = Neg(x)", limit=limit)) for limit in (None, 8 * LIMIT)]
    monkeypatch.setattr(system, "memory_size", lambda: LIMIT)
    following, given = map(pickle.loads, pickles)
    assert given(x).shape == x.shape
    with pytest.raises(MemoryError, match=r"limit of 1\.0 MiB"):
        following(x)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/pod/app", {"pod/memory.max": "2000", "pod/app/memory.max": "max"}, [2000]),
        ("5:memory:/pod\n3:cpu:/b", {"memory/pod/memory.limit_in_bytes": "7", "b/memory.max": "1"}, [7]),
        ("", {}, []),
    ],
)
def test_the_limits_of_cgroups_are_found(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n", newline="\n")
    assert list(cgroup_memory_limits(tmp_path)) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_the_process_has_no_more_memory_than_address_space(monkeypatch):
    assert system.memory_size() > LIMIT
    monkeypatch.setattr("resource.getrlimit", lambda _: (LIMIT, -1))
    assert system.memory_size() == LIMIT
