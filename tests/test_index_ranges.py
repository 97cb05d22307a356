"""An index out of range is an IndexError that tells the index, wherever one is taken."""

from typing import NamedTuple

import numpy as np
import onnx
import pytest
from arrays import normal
from onnx_files import model_of

import fastnorm as fn

# Every table has 5 places, and so takes the indices 0 to 4, or from -5 if they may count from the end.
X, TABLE, IMAGES = normal((5, 5)), normal((5, 2)), normal((5, 1, 2, 2))
TOO_HIGH, TOO_LOW = [5, 2**31 - 1, 2**32, 2**62], [-6, -(2**31), -(2**32), -(2**63)]


class Case(NamedTuple):
    call: object
    shape: tuple = (5,)  # of the indices
    wraps: bool = False
    dtype: str = "int64"
    opset: int = 24


def check(case, function):
    """The wrong index is the last, and a good call follows each."""

    def run(index):
        indices = np.zeros(case.shape, case.dtype)
        indices.flat[-1] = index
        return np.asarray(function(indices))

    good = run(4)
    if case.wraps:
        assert np.array_equal(run(-1), good) and np.array_equal(run(-5), run(0))
    for index in TOO_HIGH + TOO_LOW + [-1, -5] * (not case.wraps):
        if np.iinfo(case.dtype).min <= index <= np.iinfo(case.dtype).max:
            with pytest.raises(IndexError, match=rf"(index|label|position) {index} is out of "):
                run(index)
            assert np.array_equal(run(4), good)


EMBEDDING = fn.nn.Embedding(5, 3)
FUNCTIONS = {
    "subscript": Case(lambda x, i: x[i], wraps=True),
    "second axis": Case(lambda x, i: x[:, i], wraps=True),
    "two axes": Case(lambda x, i: x[np.arange(5), i], wraps=True),
    "take": Case(lambda x, i: np.take(x, i, 1), wraps=True, dtype="int32"),
    "Embedding": Case(lambda _, i: EMBEDDING(i)),
    "Embedding of int32": Case(lambda _, i: EMBEDDING(i), dtype="int32"),
    "cross_entropy": Case(fn.cross_entropy),
    "weighted labels": Case(lambda x, i: fn.cross_entropy(x, i, abs(X[0]), label_smoothing=0.1)),
    "unsigned labels": Case(fn.cross_entropy, dtype="uint32"),
}
WAYS = {
    "eager": lambda call: lambda i: call(X, i),
    "Tensor": lambda call: lambda i: call(fn.Tensor(X, requires_grad=True), fn.Tensor(i)).detach(),
    "compiled": lambda call: lambda i, compiled=fn.compile(call): compiled(X, i),  # noqa: B008
    "exact": lambda call: lambda i, compiled=fn.compile(call, exact=True): compiled(X, i),  # noqa: B008
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name, way):
    with fn.no_grad():
        check(FUNCTIONS[name], WAYS[way](FUNCTIONS[name].call))


@pytest.mark.parametrize("way", WAYS)
def test_no_unsigned_label_passes_for_the_ignored_one(way):
    with pytest.raises(IndexError, match="out of range"):
        WAYS[way](fn.cross_entropy)(np.uint64([0, 1, 2, 3, 2**64 - 100]))


WEIGHTS = {
    "x": X,
    "table": TABLE,
    "images": IMAGES,
    "integers": np.arange(25).reshape(5, 5),
    "row": X[0],
    "pair": X[0, :2],
    "box": np.float32([[0, 0, 1, 1]]),
    "cache": normal((1, 5, 2)),
    "token": normal((1, 1, 2)),
    "head": normal((1, 1, 1, 4)),
    "keys": normal((1, 1, 4, 4)),
    "steps": normal((4, 2, 1)),
    "point": normal((1, 1, 1)),
    "experts": normal((5, 5, 2)),
    "zero": np.int32([[0]]),
    "five": np.int32(5),
    **{f"gates{count}": normal((1, count, 1)) for count in (1, 3, 4)},
}
OURS = "com.microsoft"
NODES = [
    Case("Gather(x, i)", wraps=True),
    Case("Gather<axis=1>(x, i)", (), True, "int32"),
    Case("GatherElements(x, i)", (2, 5), True),
    Case("GatherND(x, i)", (3, 2), True),
    Case("GatherND<batch_dims=1>(x, i)", (5, 1), True),
    Case("ScatterND(x, i, row)", (1,), True),
    Case('ScatterND<reduction="add">(x, i, row)', (5, 2), True),
    Case('ScatterElements<reduction="add">(x, i, x)', (5, 5), True),
    Case('ScatterElements<reduction="max">(integers, i, integers)', (5, 5), True),
    Case('ScatterElements<reduction="mul">(x, i, table)', (5, 2), True),
    Case("TensorScatter(cache, token, i)", (1,)),
    Case("MaxUnpool<kernel_shape=[5]>(point, i)", (1, 1, 1)),
    Case("RoiAlign(images, box, i)", (1,)),
    Case("NegativeLogLikelihoodLoss(x, i)"),
    Case("SoftmaxCrossEntropyLoss<ignore_index=-100>(x, i, row)"),
    Case("ReverseSequence(steps, i)", (2,)),
    Case("RNN<hidden_size=1>(steps, gates1, gates1, , i)", (2,), dtype="int32"),
    Case("GRU<hidden_size=1>(steps, gates3, gates3, , i)", (2,), dtype="int32"),
    Case("LSTM<hidden_size=1>(steps, gates4, gates4, , i)", (2,), dtype="int32"),
    Case("RotaryEmbedding(head, table, table, i)", (1, 1)),
    Case("Attention(head, keys, keys, , , , i)", (1,)),
    Case("SequenceAt(parts, i)", (), True),
    Case(f"{OURS}.RotaryEmbedding(head, i, table, table)", (1,)),
    Case(f"{OURS}.EmbedLayerNormalization(i, , table, table, , pair, pair)", (1, 3), dtype="int32"),
    Case(f"{OURS}.EmbedLayerNormalization(zero, i, table, table, table, pair, pair)", (1, 1), dtype="int32"),
    Case(f"{OURS}.EmbedLayerNormalization(zero, , table, table, , pair, pair, , i)", (1, 1), dtype="int32"),
    Case(
        f"{OURS}.GroupQueryAttention<num_heads=1, kv_num_heads=1>(head, head, head, keys, keys, i, five)",
        (1,),
        dtype="int32",
    ),
]
if onnx.defs.has("GroupedMatMul"):
    NODES.append(Case("GroupedMatMul(x, experts, i)", (5, 1), opset=onnx.defs.onnx_opset_version()))


@pytest.mark.parametrize("is_constant", [False, True], ids=["input", "constant"])
@pytest.mark.parametrize("case", NODES, ids=lambda case: case.call)
def test_onnx(case, is_constant):
    body = "parts = SplitToSequence(x) " * ("parts" in case.call) + f"y = {case.call}"

    def loaded(signature, **weights):
        return fn.onnx.load(model_of(f"({signature}) => (float[] y)", body, case.opset, **WEIGHTS, **weights))

    def function(indices):
        try:
            return loaded("", i=indices)() if is_constant else model(indices)
        except IndexError as error:
            assert isinstance(error, ValueError) and " node 'y': " in str(error)
            raise

    model = loaded(f"{case.dtype}[] i")
    check(case, function)


@pytest.mark.parametrize(
    "call", ["Gather(x, i)", "GatherND(x, i)", "GatherElements(x, i)", "ScatterElements(x, i, u)"]
)
def test_an_empty_axis_has_no_index_0(call):
    """Kernels report a wrong index as a number other than 0."""
    model = fn.onnx.load(model_of("(float[] x, int64[] i) => (float[] y)", f"y = {call}", u=normal((1, 1))))
    model(normal((2, 1)), np.zeros((1, 1), int))
    with pytest.raises(IndexError, match="node 'y': index 0 is out of "):
        model(normal((0, 1)), np.zeros((1, 1), int))
