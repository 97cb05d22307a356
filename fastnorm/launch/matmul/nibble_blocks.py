"""A linear layer's weights of 4 or 8 bits, as a model has them."""

from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.launch.matmul.survey import LEAST_OF_EACH_SIGN

# Rounding to 4 bits makes a tenth to a third of trained weights zero. A table or a filter bank has more.
_MOST_ZEROS = 0.75
# How far from the median the size of any feature's weights may be, as a factor.
_WIDEST_SPREAD = 16
# Weights that are widened at a time, so that they stay in the cache.
_AT_ONCE = 1 << 16


def split_nibbles(packed: np.ndarray) -> np.ndarray:
    """Return the halves of each byte along the last axis, the low one first."""
    pairs = packed.astype("<u2", "C")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


class NibbleBlocks(NamedTuple):
    """A weight is ``(code - zero) * scale``, with a zero and a scale for each block of an output's terms."""

    codes: np.ndarray  # with the axes (output, block, byte); a byte's low half is the earlier term
    scales: np.ndarray  # with the axes (output, block)
    zeros: np.ndarray | None  # likewise, of bytes; without them each is the middle code
    bits: int
    depth: int
    may_quantize: bool  # the model allows the inputs to be rounded to integers

    @property
    def size(self) -> int:
        """The terms in a block."""
        return self.codes.shape[2] * 8 // self.bits

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    def _dequantized(self, outputs: slice) -> np.ndarray:
        codes = self.codes[outputs]
        weights = (split_nibbles(codes) if self.bits == 4 else codes).astype(FLOAT32)
        weights -= self.middle if self.zeros is None else self.zeros[outputs, :, None]
        weights *= self.scales[outputs, :, None]
        return weights.reshape(len(codes), -1)[:, : self.depth]

    def look_trained(self) -> bool:
        """Whether the weights have mixed signs, and read all features about equally.

        Quantizing an input errs in proportion to its largest features. That is harmless only if those
        features also make up the result.
        """
        gains, negatives, nonzeros = np.zeros(self.depth, FLOAT32), 0, 0
        step = max(1, _AT_ONCE // self.depth)
        with np.errstate(all="ignore"):
            for first in range(0, len(self.codes), step):
                weights = self._dequantized(slice(first, first + step))
                negatives += int(np.count_nonzero(weights < 0))
                nonzeros += int(np.count_nonzero(weights != 0))
                sizes = np.abs(weights, out=weights)
                # Each output counts equally, whatever its own size.
                gains += np.einsum("o,ok->k", 1 / np.maximum(np.einsum("ok->o", sizes), 1e-30), sizes)
            spread = gains / np.median(gains)
        return (
            nonzeros > (1 - _MOST_ZEROS) * len(self.codes) * self.depth
            and LEAST_OF_EACH_SIGN <= negatives / nonzeros <= 1 - LEAST_OF_EACH_SIGN
            and bool(spread.min() >= 1 / _WIDEST_SPREAD and spread.max() <= _WIDEST_SPREAD)
        )
