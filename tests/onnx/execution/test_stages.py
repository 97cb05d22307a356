"""A stage takes only what it reads, a run drops what is dead, and a stage serves every way of reaching it."""

import cProfile
import gc
import itertools
import pstats
import weakref

import numpy as np
import pytest
from arrays import assert_same_bits, normal
from onnx_files import load, model_of

import fastnorm as fn
from fastnorm.onnx.execution.carried import LiveValues

MIB = 1 << 20
COMPRESS = "keep{i} = Greater(v{i}, low) v{j} = Compress(v{i}, keep{i})"
BRANCH = """s{i} = ReduceMax<keepdims=0>(v{i}) c{i} = Greater(s{i}, low)
    v{j} = If<then_branch = a () => (float[] p) {{ k = Greater(v{i}, low) p = Compress(v{i}, k) }},
              else_branch = b () => (float[] q) {{ q = Concat<axis=0>(v{i}, v{i}) }}>(c{i})"""
LOOP = """v{j} = Loop<body = b (int64 n, bool c, float[] s) => (bool c, float[] t) {{
    k = Greater(s, low) t = Compress(s, k) }}>(once, , v{i})"""
CHAINS = {"compress": COMPRESS, "branch": BRANCH, "loop": LOOP}


def chain(link, count):
    links = " ".join(link.format(i=i, j=i + 1) for i in range(count))
    return "(float[n] v0) => (float[] y)", f"{links} y = Neg(v{count})"


def per_class(count):
    nodes = " ".join(
        f"c{i} = Constant<value_int={i}>() is{i} = Equal(labels, c{i}) y{i} = NonZero(is{i})"
        for i in range(count)
    )
    return f"(int64[n] labels) => ({', '.join(f'int64[] y{i}' for i in range(count))})", nodes


@pytest.mark.parametrize("link", CHAINS)
def test_dead_values_do_not_count_against_the_limit(link):
    proto = model_of(*chain(CHAINS[link], 40), low=np.float32(-9), once=1)
    model, x = fn.onnx.load(proto, memory_limit=16 * MIB), normal(MIB // 4)
    for _ in range(2):
        assert_same_bits(model(x), -x)


@pytest.mark.parametrize("link", CHAINS)
def test_dead_values_are_freed(link, monkeypatch):
    seen, alive, update = [], [], LiveValues.update

    def watched(self, inputs, results, *arguments):
        alive.append(len({id(array()) for array in seen if array() is not None}))
        seen.extend(map(weakref.ref, results))
        update(self, inputs, results, *arguments)

    model = load(*chain(CHAINS[link], 12), low=np.float32(-9), once=1)
    model(x := normal(100))
    monkeypatch.setattr(LiveValues, "update", watched)
    model(x)
    assert len(alive) >= 12 and max(alive) <= 8


def test_a_stage_takes_only_what_it_reads(prepared):
    labels = np.arange(300) % 30
    for label, places in enumerate(load(*per_class(30))(labels)):
        np.testing.assert_array_equal(places, np.nonzero(labels == label))
    assert max(len(stage.reads) for stage in prepared) == 2


@pytest.mark.parametrize("job", ["classes", *CHAINS])
def test_ten_times_the_stages_take_ten_times_the_work(job):
    def calls(count):
        text = per_class(count) if job == "classes" else chain(CHAINS[job], count)
        with cProfile.Profile() as profile:
            load(*text, low=np.float32(-9), once=1)(np.arange(99) if job == "classes" else normal(99))
        return pstats.Stats(profile).total_calls

    _, usual, larger = map(calls, (2, 5, 50))
    assert larger <= 11 * usual


def test_an_empty_class_prepares_only_the_stages_that_read_it(prepared):
    model = load(*per_class(30))
    model(np.arange(60) % 30)
    for missing in (0, 11):
        prepared.clear()
        labels = np.delete(np.arange(30), missing)
        for label, places in enumerate(model(labels)):
            np.testing.assert_array_equal(places, np.nonzero(labels == label))
        assert len(prepared) == 1


def test_lengths_stay_equal_from_stage_to_stage(prepared):
    body = """size = Shape(x) rows = Concat<axis=0>(x, x) places = NonZero(x) more = NonZero(rows)
        twice = Mul(size, two) same = Reshape(rows, twice) y = Add(same, rows) z = Expand(low, size)"""
    signature = "(float[n] x) => (float[] y, float[] z, int64[] places, int64[] more)"
    model = load(signature, body, two=2, low=np.float32(-9))
    for length in (3, 8, 500):
        y, z, _, more = model(x := normal(length))
        assert_same_bits(y, 2 * np.tile(x, 2))
        assert z.shape == x.shape and more.shape == (1, 2 * length)
    assert len(prepared) == 3


def test_a_value_with_two_names_counts_once():
    body = """a = Neg(x) b = Identity(a) c = Identity(a) k = NonZero(n)
        d = Add(a, b) e = Add(d, c) y = ReduceMax(e)"""
    proto = model_of("(float[m] x, int64[1] n) => (float[] y, int64[] k)", body)
    y, _ = fn.onnx.load(proto, memory_limit=5 * MIB // 2)(np.ones(MIB // 4, np.float32), np.array([1]))
    assert y.item() == -3


def test_a_mask_that_is_used_again_ends_no_further_stage(prepared):
    body = """keep = Greater(x, zero) n = Neg(x) a = Compress(x, keep) b = Compress(n, keep) c = NonZero(keep)
        y = Sub(a, b)"""
    model = load("(float[n] x) => (float[] y, int64[] c)", body, zero=np.float32(0))
    for x in map(normal, (20, 50)):
        y, places = model(x)
        assert_same_bits(y, 2 * x[x > 0])
        np.testing.assert_array_equal(places, np.nonzero(x > 0))
    assert len(prepared) == 2


def test_a_node_may_ask_for_known_elements_and_then_for_new_ones():
    body = "head = Slice(x, zero, start) y = Slice(x, start, end)"
    model = load("(float[n] x, int64[1] start, int64[1] end) => (float[] head, float[] y)", body, zero=[0])
    for start, end in [(2, 7), (3, 5)]:
        head, y = model(x := normal(9), np.array([start]), np.array([end]))
        assert_same_bits(head, x[:start])
        assert_same_bits(y, x[start:end])


def test_outputs_of_early_stages_share_no_memory_and_have_their_types():
    body = """a = Neg(x) b = Identity(a) c = Identity(x) d = Abs(x) e = Cast<to=10>(d) f = Transpose(a)
        size = Shape(x) k = NonZero(x)"""
    outputs = "float[] a, float[] b, float[] c, float16[] e, float[] f, int64[] size, int64[] k"
    model, x = load(f"(float[n, m] x) => ({outputs})", body), normal((3, 4))
    expected = [-x, -x, x, abs(x).astype(np.float16), -x.T, np.array(x.shape), np.array(x.nonzero())]
    results = [*model(x), *model.run([*model.output_names, "f"], {"x": x})]
    for result, exact in zip(results, [*expected, *expected, -x.T], strict=True):
        assert result.flags.c_contiguous and result.dtype == exact.dtype
        np.testing.assert_array_equal(result, exact)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations([x, *results], 2))


def test_stages_go_with_their_model(prepared):
    model = load(*chain(BRANCH, 3), low=np.float32(-9))
    model(normal(9))
    stages = list(map(weakref.ref, prepared))
    prepared.clear()
    gc.disable()
    try:
        del model
        assert not any(stage() for stage in stages)
    finally:
        gc.enable()
