"""Photographs, text and speech, as the models take them. All come with Python or a package."""

from pydoc_data.topics import topics

import numpy as np
import skimage.data
from PIL import Image

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PHOTOGRAPHS = ("chelsea", "astronaut", "coffee", "rocket")
PROSE = " ".join(topics["objects"].split())  # from Python's language reference
# The start of "The North Wind and the Sun", in the alphabet that Piper reads.
PHONEMES = (
    "ðə nˈɔːɹθ wˈɪnd ænd ðə sˈʌn wɜː dɪspjˈuːɾɪŋ wˌɪtʃ wʌzðə stɹˈɔŋɡɚ, "  # noqa: RUF001
    "wɛn ɐ tɹˈævəlɚ kˈeɪm ɐlˈɔŋ ɹˈæpt ɪn ɐ wˈɔːɹm klˈoʊk."  # noqa: RUF001
)


def _image(pixels: np.ndarray, height: int, width: int, mean: object, spread: object) -> np.ndarray:
    image = Image.fromarray(pixels).convert("RGB").resize((width, height))
    scaled = (np.asarray(image) / 255 - mean) / spread
    return np.ascontiguousarray(scaled.transpose(2, 0, 1)[None], np.float32)


def photograph(
    height: int = 224, width: int = 224, scaling: tuple[object, object] = IMAGENET, name: str = PHOTOGRAPHS[0]
) -> np.ndarray:
    """1x3xHxW, less the mean and over the spread that `scaling` gives."""
    return _image(getattr(skimage.data, name)(), height, width, *scaling)


def page(height: int, width: int) -> np.ndarray:
    """A photograph of a printed page."""
    return _image(skimage.data.page(), height, width, 0.5, 0.5)


def printed_lines(count: int) -> np.ndarray:
    """Pieces of that page's lines, 3x48x192 each; every other one is upside down."""
    pixels = skimage.data.page()
    pieces = [
        pixels[top : top + 20, left : left + 80] for left in (120, 200, 280) for top in (47, 65, 83, 101)
    ]
    return np.concatenate(
        [_image(np.rot90(pieces[i], 2 * i), 48, 192, 0.5, 0.5) for i in range(count)],
    )
