"""Write the README's tables and chart from the recorded results: python -m benchmarks.readme"""

import re
import statistics
from collections.abc import Collection, Iterator

from . import chart, results
from .models import report
from .models.catalog import MODELS
from .oracle import ROOT
from .records import Record

_PRECISIONS = {"speed": "default", "precision": '`"fast"`', "int8": '`"int8"`'}
_QUANTIZED = "files that are quantized already"
_OTHER_PEER = (
    '`"fast"` and `"int8"` can show a lower ratio than the default because their peer is faster:\n'
    "OpenVINO then runs as it comes, in bfloat16 where the CPU has it."
)
# The file and the key of a record, what its first ratio is of, and what that is against.
_OTHERS = (
    (results.RATIOS, "applications", "jobs in unedited libraries, under `fastnorm exec`", "ONNX Runtime"),
    (results.RATIOS, "decoding", "prompts and tokens of SmolLM2", "the faster of llama.cpp and ONNX Runtime"),
    (results.RATIOS, "backend", "seeded float32 models under `torch.compile`", "eager PyTorch"),
    (results.FIGURES, "conv3x3", "convolutions of 3x3", "the fastest peer"),
    (results.FIGURES, "norm_forward", "norms", "the fastest peer"),
    (results.FIGURES, "photos", "photographs resized", "the fastest of OpenCV, PyTorch and Pillow"),
    (results.FIGURES, "training", "training steps", "PyTorch"),
)


def _table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def _summary(speed_ups: Collection[float]) -> str:
    if not speed_ups:
        return ""
    mean, median = statistics.geometric_mean(speed_ups), statistics.median(speed_ups)
    return f"**{mean:.2f}**, {median:.2f}, {min(speed_ups):.2f}"


def _families() -> dict[str, list[str]]:
    """Return the models' titles by family."""
    families: dict[str, list[str]] = {}
    for model in sorted(MODELS.values(), key=lambda model: model.quantized):
        families.setdefault(_QUANTIZED if model.quantized else model.family, []).append(model.title)
    return families


def _model_rows(gains: dict[str, dict[str, float]]) -> Iterator[list[str]]:
    families = _families()
    quantized = families.pop(_QUANTIZED)
    families |= {"all float files": report.GROUPS["float models"], _QUANTIZED: quantized}
    yield ["family", "files (seeded)", *_PRECISIONS.values()]
    for family, titles in families.items():
        figures = ["speed"] if family == _QUANTIZED else _PRECISIONS
        cells = [
            _summary([gains[figure][title] for title in titles if title in gains[figure]])
            for figure in figures
        ]
        count = f"{len(titles)} ({sum('seeded' in title for title in titles)})"
        yield [family, count, *cells, *[""] * (len(_PRECISIONS) - len(cells))]


def _other_rows(gains: dict[str, dict[str, float]]) -> Iterator[list[str]]:
    yield ["what", "against", "speed-up"]
    for file, key, what, peer in _OTHERS:
        if record := results.read(file).get(key):
            # PyTorch's bfloat16 is slow on many CPUs, which would flatter the mean.
            cases = {
                name: gain for name, gain in record["ratios"][0]["cases"].items() if "bfloat16" not in name
            }
            yield [f"{len(cases)} {what}", peer, _summary(cases.values())]
    for figure, what in (
        ("start", "loading and the first result, without imports"),
        ("new_shapes", "the first run at a new shape"),
    ):
        yield [f"{what}, {len(gains[figure])} files", "ONNX Runtime", _summary(gains[figure].values())]


def _left_out(gains: dict[str, dict[str, float]]) -> Iterator[str]:
    for figure, precision in _PRECISIONS.items():
        if failed := [title for title in report.GROUPS["float models"] if title not in gains[figure]]:
            yield f"Left out of {precision}, for failing its check of accuracy: {'; '.join(failed)}."


def main() -> None:
    stored: dict[str, dict[str, Record]] = results.read(report.STORED)
    gains = {figure: report.as_suite(figure, rows)["ratios"][0]["cases"] for figure, rows in stored.items()}
    machine = results.machine(next(iter(stored["speed"].values()))["conditions"])
    bars = [(family, [gains["speed"][title] for title in titles]) for family, titles in _families().items()]
    caption = "Speed-up over the faster of ONNX Runtime and OpenVINO (bar: geometric mean; dot: one model)"
    chart.draw(bars, f"{caption}\n{machine}", results.FOLDER / "families.svg")
    blocks = [
        f"Measured on {machine}.",
        _table([*_model_rows(gains)]),
        _OTHER_PEER,
        *_left_out(gains),
        _table([*_other_rows(gains)]),
    ]
    path, text = ROOT / "README.md", "\n\n".join(blocks)
    before, _, after = re.split(r"(?s)(?<=readme -->\n)(.*)(?=<!-- end)", path.read_text(encoding="utf-8"))
    path.write_text(f"{before}\n{text}\n\n{after}", encoding="utf-8")


if __name__ == "__main__":
    main()
