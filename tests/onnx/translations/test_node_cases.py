"""ONNX's own node tests: each passes or is refused with a message, and none gives a wrong answer."""

import re

import pytest
from node_cases import cases_by_operator, refusal

from fastnorm.onnx.translations.table import TRANSLATIONS


@pytest.fixture(scope="module")
def refusals():
    return {operator: [refusal(case) for case in cases] for operator, cases in cases_by_operator().items()}


def test_every_refusal_says_what_is_not_supported(refusals):
    for message in filter(None, (text for found in refusals.values() for text in found)):
        assert re.search("supported", message), message


def test_every_operator_passes_some_cases(refusals):
    # Other domains and the random operators have none. Those of sequences take or give them, as no model may.
    failing = {operator for operator in TRANSLATIONS if None not in refusals.get(operator, [None])}
    assert failing <= {"SplitToSequence", "SequenceInsert"}


def test_norms_and_convolutions_pass(refusals):
    found = [
        message
        for operator, messages in refusals.items()
        if re.search("Conv|[nN]orm", operator)
        for message in messages
    ]
    assert len(found) > 100 and found.count(None) >= 0.95 * len(found)
