"""Pillow, which has one thread, and no image of several float channels."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from PIL import Image

from ..model import Job, Runner

VERSION = {"Pillow": Image.__version__}

# By the axes after the plane. RGBA would weight the colours by alpha.
MODES = {(): "L", (3,): "RGB", (4,): "RGBX"}


def resize_image(job: Job) -> Iterator[Runner]:
    x, resampling = job.arrays["x"], Image.Resampling[job.options["mode"].upper()]
    if x.dtype == np.uint8:
        image = Image.frombytes(MODES[x.shape[2:]], x.shape[1::-1], x.tobytes())
        yield Runner(partial(image.resize, job.options["size"][::-1], resampling), np.asarray)


OPS = {"resize_image": resize_image}
