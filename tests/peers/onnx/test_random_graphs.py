"""Random small graphs with free lengths agree with ONNX Runtime at several shapes, also lengths of 1."""

import inspect
import os
import re

import numpy as np
import onnx
import onnx_recipes
from arrays import assert_same_bits, assert_within
from onnx_builder import RUNS

import fastnorm.onnx
from fastnorm.onnx.translations.table import TRANSLATIONS

SEED = int(os.environ.get("FASTNORM_TEST_SEED", "0"))
GRAPHS = 300 * int(os.environ.get("FASTNORM_TEST_ROUNDS", "1"))


def check(builder):
    proto, outputs = builder.finished()
    try:
        model = fastnorm.onnx.load(proto.SerializeToString())
        # The first shapes come again, after the model has seen the others.
        for run in (*range(RUNS), 0):
            feed = {one.name: one.arrays[run].copy() for one in builder.inputs}
            for found, value in zip(model.run(None, feed), outputs, strict=True):
                label, expected = f"{value.name} in run {run}", value.arrays[run]
                assert (found.shape, found.dtype) == (expected.shape, expected.dtype), label
                assert found.flags.c_contiguous and found.flags.writeable, label
                assert not any(np.may_share_memory(found, one) for one in feed.values()), label
                assert_within(found, expected.astype(float), value.bound(run), label)
            for one in builder.inputs:
                assert_same_bits(feed[one.name], one.arrays[run], f"input {one.name}")
    except BaseException as error:
        error.add_note(f"free lengths {builder.free}\n{onnx.printer.to_text(proto)}")
        raise


def test_random_graphs():
    unseen = TRANSLATIONS.keys() & set(re.findall(r"\w+", inspect.getsource(onnx_recipes))) - {"Constant"}
    assert len(unseen) > 100
    for number in range(GRAPHS + 3000):
        builder = onnx_recipes.random_graph([SEED, number])
        check(builder)
        unseen -= {node.op_type for node in builder.nodes}
        if number >= GRAPHS and not unseen:
            break
    assert not unseen, "these recipes never fit"
