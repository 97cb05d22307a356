"""Random small graphs with free lengths agree with ONNX Runtime at several shapes, also lengths of 1."""

import inspect
import re

import numpy as np
import onnx
import onnx_recipes
from arrays import assert_same_bits, assert_within
from fuzzing import assert_no_fault
from machines import ROUNDS, SEED
from onnx_builder import RUNS

import fastnorm.onnx
from fastnorm.onnx.translations.table import TRANSLATIONS

GRAPHS = 300 * ROUNDS


def check(builder):
    proto, outputs = builder.finished()
    try:
        model = fastnorm.onnx.load(proto.SerializeToString())
        # The first shapes come again, after the model has seen the others.
        for run in (*range(RUNS), 0):
            feed = {declared.name: declared.arrays[run].copy() for declared in builder.inputs}
            for found, value in zip(model.run(None, feed), outputs, strict=True):
                label, expected = f"{value.name} in run {run}", value.arrays[run]
                assert (found.shape, found.dtype) == (expected.shape, expected.dtype), label
                assert found.flags.c_contiguous and found.flags.writeable, label
                assert not any(np.may_share_memory(found, array) for array in feed.values()), label
                assert_within(found, expected.astype(float), value.bound(run), label)
            for graph_input in builder.inputs:
                assert_same_bits(feed[graph_input.name], graph_input.arrays[run], f"input {graph_input.name}")
    except BaseException as error:
        error.add_note(f"free lengths {builder.free}\n{onnx.printer.to_text(proto)}")
        raise


def test_random_graphs():
    source = "".join(map(inspect.getsource, onnx_recipes.FAMILIES))
    unseen = TRANSLATIONS.keys() & set(re.findall(r"\w+", source)) - {"Constant"}
    assert len(unseen) > 140
    for number in range(GRAPHS + 3000):
        builder = onnx_recipes.random_graph([SEED, number])
        check(builder)
        unseen -= {word for node in builder.nodes for word in re.findall(r'op_type: "(\w+)', str(node))}
        if number >= GRAPHS and not unseen:
            break
    assert not unseen, "these recipes never fit"


def test_damaged_graphs(tmp_path):
    builders = [onnx_recipes.random_graph([SEED, number, 1]) for number in range(50 * ROUNDS)]
    groups = [
        [(builder.finished()[0], {x.name: x.arrays[0] for x in builder.inputs})] for builder in builders
    ]
    assert_no_fault(tmp_path / "corpus", groups, SEED, 300 * ROUNDS)
