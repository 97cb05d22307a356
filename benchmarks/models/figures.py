"""What is measured of each model, and against which peers."""

from dataclasses import dataclass

from ..columns import FASTNORM, ONNXRUNTIME, OPENVINO
from ..model import Column, Ratio

REPEATED = Column("fn repeated", "fastnorm")
VS_ORT = Ratio("vs ORT", FASTNORM, (ONNXRUNTIME,))


@dataclass(frozen=True)
class Figure:
    title: str
    meaning: str
    columns: tuple[Column, ...] = (FASTNORM, ONNXRUNTIME)
    ratios: tuple[Ratio, ...] = (VS_ORT,)
    unit: str = "ms"


FIGURES = {
    "speed": Figure(
        "Speed",
        "a run at a shape that has run before; the best median of the rounds",
        (FASTNORM, ONNXRUNTIME, OPENVINO),
        (Ratio("vs fastest peer", FASTNORM, (ONNXRUNTIME, OPENVINO)),),
    ),
    "new_shapes": Figure(
        "New shapes",
        "the first run at an unseen shape, after a warm-up at another; the mean over several shapes, and the "
        f"median of the rounds. *{REPEATED.title}* is fastnorm's later runs at the same shapes",
        (FASTNORM, REPEATED, ONNXRUNTIME),
        (VS_ORT, Ratio("first over repeated", FASTNORM, (REPEATED,), contest=False, cost=True)),
    ),
    "start": Figure(
        "Start", "loading the file and the first result, imports left out; the median of the rounds"
    ),
    "memory": Figure(
        "Memory",
        "the process's peak resident size after all the shapes; the median of the rounds",
        unit="MiB",
    ),
}
