"""Loop and Scan, both as one step and turn by turn between stages."""

import _thread
import gc
import pickle
import threading

import numpy as np
import pytest
from arrays import assert_within, normal
from onnx_files import load, model_of

import fastnorm as fn

W = normal((4, 4)) / 2
NUMBERS = {"w": W, "zero": 0, "one": [1], "first": [0], "ten": np.float32(10)}


def loop(head, steps, stacks=False):
    """A Loop with the state `s`, whose body makes `go` and `t`."""
    return f"""y{", all" * stacks} = Loop<body = b (int64 i, bool c, float[] s) =>
        (bool go, float[] t {", float[4] u" * stacks}) {{ {steps} {"u = Neg(t)" * stacks} }}>({head})"""


def test_a_counted_loop_is_one_step_for_any_count(prepared):
    steps = "go = Identity(c) row = Gather(x, i) p = MatMul(s, w) t = Add(p, row)"
    body = f"n = Shape<end=1>(x) h = Gather(x, zero) {loop('n, , h', steps, True)}"
    model = load("(float[n, 4] x) => (float[] y, float[] all)", body, **NUMBERS)
    for count in (5, 1, 12):
        x = normal((count, 4))
        states = [x[0].astype(float)]
        for row in x:
            states.append(states[-1] @ W + row)
        y, stacked = model(x)
        assert_within(y, states[-1], 1e-4)
        assert_within(stacked, -np.array(states[1:]), 1e-4)
    assert len(prepared) == 1 and "NumPy" not in model.explain({"x": x})


@pytest.mark.parametrize("stacks", [False, True])
@pytest.mark.parametrize("stops", [False, True])
def test_counts_and_conditions_that_depend_on_data(prepared, stacks, stops):
    steps = "t = Add(s, s) m = ReduceMax<keepdims=0>(t) go = " + ("Less(m, ten)" if stops else "Identity(c)")
    signature = f"(float[4] x, int64 n, bool k) => (float[] y {', float[] all' * stacks})"
    model = pickle.loads(pickle.dumps(load(signature, loop("n, k, x", steps, stacks), **NUMBERS)))
    for start, most, going in [
        (1, 9, True),
        (0.1, 9, True),
        (1, 2, True),
        (1, 0, True),
        (1, -3, True),
        (1, 9, False),
    ]:
        states = [np.full(4, start, np.float32)]
        while going and len(states) <= most and not (stops and states[-1][0] >= 10):
            states.append(2 * states[-1])
        y, *stacked = model.run(None, {"x": states[0], "n": np.int64(most), "k": np.bool_(going)})
        assert np.array_equal(y, states[-1]) and not np.shares_memory(y, states[0])
        assert all(np.array_equal(stack, -np.array(states)[1:]) for stack in stacked)
    assert len(prepared) <= (4 if stacks else 1)


def test_a_state_that_grows_and_a_body_with_stages(prepared):
    steps = """go = Identity(c) start = Reshape(i, one) end = Add(start, one) part = Slice(x, first, end)
        found = NonZero(part) flat = Squeeze(found, first)
        new = Gather(x, flat) t = Concat<axis=0>(s, new)"""
    model = load("(float[n] x) => (float[] y)", f"n = Size(x) {loop('n, , x', steps)}", **NUMBERS)
    for count in (5, 40, 17):
        x = np.float32(np.arange(count) % 3 != 1) * normal((count,))
        assert np.array_equal(
            model(x), np.concatenate([x, *(x[:n][x[:n] != 0] for n in range(1, count + 1))])
        )
    assert len(prepared) < 10


def test_states_that_change_places():
    body = """p, q = Loop<body = b (int64 i, bool c, float16[] s, float16[] t) =>
        (bool c, float16[] t, float16[] u) { u = Add(s, t) }>(n, , x, x)"""
    model = load("(float16[2] x, int64 n) => (float16[] p, float16[] q)", body)
    found = model(np.ones(2, np.float16), np.int64(9))
    assert [array.dtype for array in found] == [np.float16] * 2 and np.array_equal(
        found, [[55, 55], [89, 89]]
    )


SUMS = """total, sums = Scan<num_scan_inputs=1, {} body = d (float[] a, float[] e) => (float[] f, float[] g)
    {{ f = Add(a, e) g = {} }}>({})"""


@pytest.mark.parametrize("shown", ["Identity(f)", "Reshape(f, shape)"])
def test_scan_along_any_axis_in_either_direction(shown):
    options = (
        "scan_input_axes=[-1], scan_input_directions=[1], scan_output_axes=[1], scan_output_directions=[1],"
    )
    signature = "(float[m] h, float[m, n] x, int64[1] shape) => (float[] total, float[] sums)"
    model = load(signature, SUMS.format(options, shown, "h, x"))
    for shape in [(3, 5), (2, 1), (4, 7)]:
        x = normal(shape)
        total, sums = model(np.zeros(len(x), np.float32), x, np.array([-1]))
        assert_within(total, x.sum(1), 1e-5)
        assert_within(sums, x[:, ::-1].cumsum(1)[:, ::-1], 1e-5)


def test_scan_of_nothing():
    model = load(
        "(float[3] h, float[n, 3] x) => (float[] total, float[] sums)", SUMS.format("", "Neg(f)", "h, x")
    )
    total, sums = model(normal((3,)), normal((0, 3)))
    assert np.array_equal(total, normal((3,))) and sums.shape == (0, 3)


@pytest.mark.parametrize("stacks", [False, True])
def test_loops_within_loops(stacks):
    inner = (
        "t = Loop<body = e (int64 j, bool k, float[] v) => (bool k, float[] z) { z = Add(v, x) }>(i, , total)"
    )
    steps = f"go = Identity(c) {SUMS.format('', 'Neg(f)', 's, w')} {inner}"
    model, x = load("(float[4] x, int64 n) => (float[] y)", loop("n, , x", steps, stacks), w=W), normal((4,))
    assert_within(model(x, np.int64(5)), 11 * x + 5 * W.sum(0), 1e-4)


@pytest.mark.parametrize("stacks", [False, True])
def test_an_endless_loop_answers_an_interrupt(request, stacks):
    gc.disable()  # Python drops an interrupt that lands in one of the collector's callbacks
    request.addfinalizer(gc.enable)
    model = load("(float[4] x, bool k) => (float[] y)", loop(", k, x", "go = Identity(c) t = Neg(s)", stacks))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, _thread.interrupt_main).start()
        model(normal((4,)), np.True_)


@pytest.mark.parametrize(
    ("head", "steps", "stacks"),
    [
        (", k, x", "t = Neg(s)", True),
        ("many, k, x", "t = Neg(s)", True),
        (", k, x", "t = Concat<axis=0>(s, s)", False),
    ],
)
def test_an_endless_loop_meets_the_memory_limit(head, steps, stacks):
    body = loop(head, f"go = Identity(c) {steps}", stacks)
    proto = model_of("(float[4] x, bool k) => (float[] y)", body, many=2**63 - 1)
    with pytest.raises(MemoryError, match="memory_limit"):
        fn.onnx.load(proto.SerializeToString(), memory_limit=1 << 20)(normal((4,)), np.True_)


@pytest.mark.parametrize(
    ("head", "steps", "words"),
    [
        ("n, , x", "t = Gather(x, i)", "index 4 is out of range"),
        ("n, , x", "e = Gather(x, i) t = Add(s, e)", "index 4 is out of range"),
        ("n, , x", "t = Concat<axis=0>(s, s)", "Loop node .* same shape"),
        ("n, , x, x", "t = Neg(s)", "4 inputs, and its body 3"),
        ("n, , x", "t = Neg(nowhere)", "nothing makes the value"),
    ],
)
def test_faults_in_a_loop(head, steps, words):
    with pytest.raises(ValueError, match=words):
        body = loop(head, f"go = Identity(c) {steps}", stacks=True)
        load("(float[4] x) => (float[] all)", body, n=5)(normal((4,)))


def test_sequences_pass_through_stages_and_into_bodies():
    steps = "go = Identity(c) e = SequenceAt(parts, i) t = Add(s, e)"
    body = f"""rows = SplitToSequence<keepdims=0>(x) fewer = SequenceErase(rows, zero) h = SequenceAt(rows, k)
        parts = SequenceInsert(fewer, h) n = SequenceLength(parts) {loop("n, , h", steps)}
        z = ConcatFromSequence<axis=-1, new_axis=1>(parts)"""
    model = load("(float[n, 4] x, int64 k) => (float[] y, float[] z)", body, zero=0)
    for count, place in [(3, 1), (5, -1)]:
        x = normal((count, 4))
        y, z = model(x, np.int64(place))
        assert_within(y, x[1:].sum(0) + 2 * x[place], 1e-5)
        assert np.array_equal(z.T, [*x[1:], x[place]])
    with pytest.raises(IndexError, match="5 is out of range"):
        model(x, np.int64(5))
    with pytest.raises(ValueError, match="not supported: the output 'y', which is no tensor"):
        load("(float[4] x) => (seq(float[]) y)", "y = SplitToSequence(x)")


@pytest.mark.parametrize("steps", ["go = Identity(c)", "go = Less(i, n)"])
def test_a_list_that_a_loop_appends_to_keeps_a_free_length(prepared, steps):
    body = f"""first = SequenceConstruct(x)
        list, last = Loop<body = b (int64 i, bool c, seq(float[]) old, float[] s) =>
            (bool go, seq(float[]) new, float[] t) {{ {steps} t = Add(s, x) new = SequenceInsert(old, t) }}
        >(n, , first, x)
        y = ConcatFromSequence<axis=1>(list)"""
    model, x = load("(float[2, 3] x, int64 n) => (float[] y)", body), normal((2, 3))
    for count in (3, 8, 5, 0):
        assert_within(
            model(x, np.int64(count)),
            np.hstack([x * (1 + iteration) for iteration in range(count + 1)]),
            1e-5,
        )
    assert len(prepared) <= 4
    with pytest.raises(ValueError, match="not supported: a Loop's state 'old'"):
        load("(float[2, 3] x, int64 n) => (float[] y)", body.replace("(old, t)", "(old, t, i)"))


def test_a_large_weight_serves_both_a_stage_and_a_body():
    steps = "go = Identity(c) p = MatMul(s, w) t = Concat<axis=0>(s, p)"
    w, x = normal((256, 256)) / 16, normal((1, 256))
    model = load(
        "(float[n, 256] x) => (float[] y)", f"h = MatMul(x, w) {loop('two, , h', steps)}", w=w, two=2
    )
    powers = [x @ np.linalg.matrix_power(w.astype(float), power) for power in (1, 2, 2, 3)]
    for runner in (model, model, pickle.loads(pickle.dumps(model))):
        assert_within(runner(x), np.concatenate(powers), 1e-4)


@pytest.mark.parametrize(("layer", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_gives_zeros_for_an_empty_sequence(layer, gates):
    body = f'y, last = {layer}<hidden_size=2, direction="bidirectional">(x, w, w, , , first)'
    signature = "(float[t,n,2] x, float[2,n,2] first) => (float[] y, float[] last)"
    model, first = load(signature, body, w=normal((2, 2 * gates, 2))), normal((2, 3, 2))
    assert model(normal((4, 3, 2)), first)[0].shape == (4, 2, 3, 2)
    y, last = model(normal((0, 3, 2)), first)
    assert y.shape == (0, 2, 3, 2) and np.array_equal(last, np.zeros_like(first))
