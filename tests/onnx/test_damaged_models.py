"""A damaged model or input gets an answer or a clear error: never a crash, a hang or an internal error."""

import pytest
from fuzzing import assert_no_fault
from machines import ROUNDS, SEED
from node_cases import models_and_feeds
from small_models import MODELS_AND_FEEDS

import fastnorm.onnx


@pytest.mark.parametrize(("model", "feed"), MODELS_AND_FEEDS)
def test_the_small_models_run_until_they_are_damaged(model, feed):
    assert fastnorm.onnx.load(model).run(None, feed)[0].size


def test_small_models(tmp_path):
    assert_no_fault(tmp_path / "corpus", [[one] for one in MODELS_AND_FEEDS], SEED, 400 * ROUNDS)


def test_node_cases(tmp_path):
    assert_no_fault(tmp_path / "corpus", models_and_feeds(), SEED, 800 * ROUNDS)
