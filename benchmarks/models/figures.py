"""What is measured of each model, and against which peers."""

from dataclasses import dataclass

from ..columns import FAST, FASTNORM, ONNXRUNTIME, OPENVINO
from ..model import Column, Ratio

REPEATED = Column("fn repeated", "fastnorm")
HIGH = Column("fn high", "fastnorm", "high")
AS_IT_COMES = Column("OpenVINO as it comes", "openvino", "as it comes")
FAST_TOLERANCE = 3e-3  # or a third of that column's error, or the model's own, whichever is most
INT8 = Column("fn int8", "fastnorm", "int8")
DYNAMIC = Column("ORT dynamic", "onnxruntime", "dynamic")
INT8_TOLERANCE = 0.04  # likewise, with that column's error
VS_ORT = Ratio("vs ORT", FASTNORM, (ONNXRUNTIME,))


@dataclass(frozen=True)
class Figure:
    title: str
    meaning: str
    columns: tuple[Column, ...] = (FASTNORM, ONNXRUNTIME)
    ratios: tuple[Ratio, ...] = (VS_ORT,)
    unit: str = "ms"
    page: str = "models.rst"
    errors: str = ""  # if the columns' errors are shown, how they are judged


FIGURES = {
    "speed": Figure(
        "Speed",
        "a run at a shape that has run before; the best median of the rounds",
        (FASTNORM, ONNXRUNTIME, OPENVINO),
        (Ratio("vs fastest peer", FASTNORM, (ONNXRUNTIME, OPENVINO)),),
    ),
    "precision": Figure(
        "Precision",
        f"a run at a shape that has run before; the best median of the rounds. *{HIGH.title}*, "
        f'*{FASTNORM.title}* and *{FAST.title}* are ``precision="high"``, ``"default"`` and ``"fast"``. '
        f"*{AS_IT_COMES.title}* has no precision hint, so it computes in bfloat16 where the CPU can",
        (HIGH, FASTNORM, FAST, ONNXRUNTIME, AS_IT_COMES),
        (Ratio("fast vs fastest peer", FAST, (ONNXRUNTIME, AS_IT_COMES)),),
        page="precision.rst",
        errors=f"*{FAST.title}* is wrong past the largest of {FAST_TOLERANCE:g}, a third of OpenVINO's "
        f"error, and the model's own tolerance. *{AS_IT_COMES.title}* is timed whatever its error.",
    ),
    "int8": Figure(
        "Bytes",
        f'the same for float models with ``precision="int8"``. *{DYNAMIC.title}* runs what ONNX Runtime\'s '
        "``quantize_dynamic`` makes of the file's matrix products, with signed weights and a scale for each "
        "channel",
        (INT8, FAST, ONNXRUNTIME, DYNAMIC, AS_IT_COMES),
        (
            Ratio("int8 vs fastest peer", INT8, (ONNXRUNTIME, DYNAMIC, AS_IT_COMES)),
            Ratio("int8 vs ORT", INT8, (ONNXRUNTIME,), contest=False),
        ),
        page="precision.rst",
        errors=f"*{INT8.title}* is wrong past the larger of {INT8_TOLERANCE:g} and a third of the error of "
        f"*{DYNAMIC.title}*, which is timed whatever that is.",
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
