"""OpenCV's resize by area."""

from collections.abc import Iterator
from functools import partial

import cv2

from ..model import Job, Runner

VERSION = {"OpenCV": cv2.__version__}


def resize_image(job: Job) -> Iterator[Runner]:
    cv2.setNumThreads(job.threads)
    yield Runner(
        partial(cv2.resize, job.arrays["x"], job.options["size"][::-1], interpolation=cv2.INTER_AREA)
    )


OPS = {"resize_image": resize_image}
