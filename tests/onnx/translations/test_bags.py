"""Embedding bags, as PyTorch's two exporters write them."""

import numpy as np
import pytest
from arrays import assert_within, normal
from machines import each_isa  # noqa: F401
from onnx_files import load

INPUTS = "(int64[n] ids, float[n] w, int64[m] offsets) => (float[] y)"
NUMBERS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "first": [0],
    "second": [1],
    "last": [-1],
    "far": [2**62],
    "yes": True,
}


def counted(table, reduction="ReduceSum", factor="weights", axis="first"):
    steps = f"""ends = Slice(offsets, second, far) count = Size(ends)
        y = Loop<body = b (int64 i, bool c) => (bool go, float[] row) {{
            s = Gather(offsets, i) e = Gather<axis=0>(ends, i)
            s1 = Unsqueeze(s, first) e1 = Unsqueeze(e, first)
            some = Slice(ids, s1, e1, first) rows = Gather(table, some)
            own = Slice(w, s1, e1, first) weights = Unsqueeze(own, second)
            weighted = {f"Mul(rows, {factor})" if factor else "Identity(rows)"}
            row = {reduction}<keepdims=0>(weighted, {axis}) go = Cast<to=9>(yes)
        }}>(count, yes)"""
    return load(INPUTS, steps, table=table, **NUMBERS)


SUM = "r = ReduceSum(some, first)"
MEAN = """final = Sub(count, one) is_last = Equal(at, final)
    r = If(is_last)<
        then_branch = l () => (float[] q) {
            total = ReduceSum(some, first) n = Shape<start=0, end=1>(ids) rest = Sub(n, s)
            nought = CastLike(zero, rest) has_any = Greater(rest, nought)
            q = If(has_any)<
                then_branch = d () => (float[] d1) { by = Cast<to=1>(rest) d1 = Div(total, by) },
                else_branch = k () => (float[] k1) { k1 = Identity(total) }> },
        else_branch = o () => (float[] o1) { o1 = ReduceMean(some, first) }>"""


def while_less(table, factor="weights", reduction=SUM):
    steps = f"""rows = Gather(table, ids) weights = Unsqueeze(w, second)
        weighted = {f"Mul(rows, {factor})" if factor else "Identity(rows)"}
        size = Size(offsets) count = Sub(size, one) any = Less(zero, count) none = SequenceEmpty()
        all, done = Loop<body = b (int64 i, bool c, seq(float) old, int64 at) =>
            (bool go, seq(float) new, int64 next) {{
            a0 = Reshape(at, last) u = CastLike(one, a0) a1 = Add(a0, u) a2 = Add(a0, two)
            s = Slice(offsets, a0, a1) e = Slice(offsets, a1, a2) empty = Equal(s, e)
            row = If(empty)<
                then_branch = t () => (float[] z) <float[1,3] z = {{0, 0, 0}}> {{ }},
                else_branch = f () => (float[] r) {{
                    some = Slice(weighted, s, e) {reduction} }}>
            new = SequenceInsert(old, row) next = Add(at, one) go = Less(next, count)
        }}>(, any, none, zero)
        y = ConcatFromSequence<axis=0>(all)"""
    return load(INPUTS, steps, table=table, **NUMBERS)


def check(model, table, is_weighted=True, averages=False, is_one_step=True):
    rng = np.random.default_rng(0)
    for sizes in ([3, 0, 1, 200, 64, 0], [5], [2] * 40):
        offsets = np.cumsum([0, *sizes])
        ids, w = rng.integers(-len(table), len(table), offsets[-1]), normal((offsets[-1],))
        rows = table[ids].astype(float) * (w[:, None] if is_weighted else 1)
        exact = [bag.sum(0) / (max(len(bag), 1) if averages else 1) for bag in np.split(rows, offsets[1:-1])]
        assert_within(model(ids, w, offsets), np.array(exact), 3e-5)
    assert ("embedding_bags" in model.explain({"ids": ids, "w": w, "offsets": offsets})) == is_one_step
    ids[7] = len(table)
    with pytest.raises(ValueError, match="out of range"):
        model(ids, w, offsets)


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("width", [1, 37])
def test_a_counted_loop_over_bags_is_one_step(width):
    table = normal((50, width))
    check(counted(table), table)
    check(counted(table, "ReduceMean", None), table, is_weighted=False, averages=True)


@pytest.mark.parametrize("factor", ["weights", None])
def test_a_loop_that_appends_bags_is_one_step(factor):
    check(while_less(table := normal((50, 3)), factor), table, is_weighted=bool(factor))


def test_a_loop_that_appends_means_is_one_step():
    model = while_less(table := normal((50, 3)), None, MEAN)
    check(model, table, is_weighted=False, averages=True)
    # The exporter divides the last bag by all the indices that are left.
    y = model(np.arange(9), normal((9,)), np.array([0, 2, 5]))
    assert_within(y, np.array([table[:2].mean(0, float), table[2:5].sum(0, float) / 7]), 1e-6)


def test_bounds_are_those_of_slices():
    table, ids = normal((9, 3)), np.arange(9)
    y = counted(table, factor=None)(ids, normal((9,)), np.array([-99, -7, 5, 3, 99]))
    exact = [table[part].sum(0, float) for part in np.s_[:2, 2:5, 5:3, 3:]]
    assert_within(y, np.array(exact), 1e-6)


def test_a_loop_that_only_looks_alike_runs_as_a_loop():
    table, ids, offsets = normal((9, 3)), np.arange(6), np.array([0, 2, 4, 6])
    bags = table[:6].astype(float).reshape(3, 2, 3)
    for model, exact in [
        (counted(table, factor=None, axis="second"), bags.sum(2)),
        (counted(table, factor="rows"), (bags**2).sum(1)),
        (counted(table, "ReduceMax", None), bags.max(1)),
    ]:
        assert_within(model(ids, normal((6,)), offsets), exact, 1e-5)
