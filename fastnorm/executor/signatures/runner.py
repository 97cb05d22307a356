"""The module ``_runner``, which has one binder of its own."""

from collections.abc import Sequence
from typing import NamedTuple

from fastnorm.executor.signatures.base import View, signature


@signature
class WriteNumbersCall(NamedTuple):
    """Writes numbers, which may be free lengths, into an array."""

    out: View  # dense, of int64
    values: Sequence[int]
