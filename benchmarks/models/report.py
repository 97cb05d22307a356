"""The models' rows as tables, for the terminal and for the docs."""

import json

from .. import results, tables
from ..records import Record, ratios_of
from .catalog import MODELS
from .figures import FIGURES

STORED = "models.json"
# By figure, then by model. Each row has its own conditions, since any may be measured again alone.
Rows = dict[str, dict[str, Record]]
GROUPS = {
    group: [model.title for model in MODELS.values() if model.quantized == quantized]
    for group, quantized in {"float models": False, "quantized models": True}.items()
}
ERRORS = "the relative L2 error of the worst output against ONNX Runtime's"


def as_suite(name: str, rows: dict[str, Record]) -> Record:
    figure, cells = FIGURES[name], {MODELS[model].title: row["cells"] for model, row in rows.items()}
    titles = [column.title for column in figure.columns]
    ratios = [ratio | {"groups": GROUPS} for ratio in ratios_of(figure.ratios, cells)]
    return {"title": figure.title, "columns": titles, "ms": cells, "ratios": ratios}


def _errors(name: str, rows: dict[str, Record]) -> tables.Rows:
    titles = [column.title for column in FIGURES[name].columns]
    cells = {MODELS[model].title: row["errors"] for model, row in rows.items()}
    return tables.grid(titles, cells, lambda error: f"{error:.1e}" if error else "0")


def _reasons(measured: Rows) -> list[str]:
    """Why each cell that has no figure has none."""
    found = (
        tables.reason(MODELS[model].title, title, row["cells"][title], why)
        for rows in measured.values()
        for model, row in rows.items()
        for title, why in row["why"].items()
    )
    return list(dict.fromkeys(found))


def _origin(row: Record) -> str:
    return f"{tables.provenance(row['conditions'])} Rounds: {row['rounds']}."


def _origins(measured: Rows) -> list[str]:
    """How the rows were measured. A model is named only if it differs from most in its table."""
    subjects: dict[str, list[str]] = {}
    for figure, rows in measured.items():
        models: dict[str, list[str]] = {}
        for model, row in rows.items():
            models.setdefault(_origin(row), []).append(MODELS[model].title)
        for place, origin in enumerate(sorted(models, key=lambda key: -len(models[key]))):
            named = f" of {'; '.join(models[origin])}" if place else ""
            subjects.setdefault(origin, []).append(f"*{FIGURES[figure].title}*{named}")
    if len(subjects) == 1:
        return list(subjects)
    return [f"{', '.join(names)}: {origin}" for origin, names in subjects.items()]


def text(measured: Rows, threads: int) -> str:
    parts = [
        tables.suite_text(as_suite(figure, rows) | {"threads": threads}, FIGURES[figure].unit)
        for figure, rows in measured.items()
        if rows
    ]
    for figure, rows in measured.items():
        if rows and FIGURES[figure].errors:
            parts.append("\n".join([f"Error ({ERRORS})", *tables.aligned(_errors(figure, rows))]))
    return "\n\n".join(filter(None, [*parts, "\n".join(_reasons(measured)), *_origins(measured)]))


def _rst(measured: Rows) -> str:
    blocks = []
    for name, rows in measured.items():
        if rows:
            figure = FIGURES[name]
            blocks.append(f"**{figure.title}**, in {figure.unit}: {figure.meaning}.")
            blocks += tables.table_and_verdicts(as_suite(name, rows))
            if figure.errors:
                blocks.append(f"**Error**: {ERRORS}; infinite if a shape differs. {figure.errors}")
                blocks.append(tables.rst_table(_errors(name, rows)))
    return tables.rst(
        *blocks,
        "A *vs* ratio is the peer's figure over fastnorm's: above 1, fastnorm is better. Results are checked "
        "against those of ONNX Runtime (ORT). *seeded*: the weights are random. *dynamo*: the file is from "
        "PyTorch's default exporter. *pinned excitation*: Kokoro's vocoder takes phases that rounding "
        "decides, so each engine computes them but goes on with ORT's; the voice is made up. "
        "Command: ``python -m benchmarks.models``.",
        "\n".join(_reasons(measured)),
        *_origins(measured),
    )


def _draw(rows: dict[str, Record]) -> None:
    from .. import chart  # only here is matplotlib needed

    for ratio in as_suite("speed", rows)["ratios"]:
        ranked = sorted(ratio["cases"].items(), key=lambda case: -case[1])
        caption = "fastnorm's speed-up over the faster of ONNX Runtime and OpenVINO"
        caption += f"\n{results.machine(next(iter(rows.values()))['conditions'])}"
        chart.draw(
            [(model, [value]) for model, value in ranked], caption, results.own_folder() / "models.svg"
        )


def store(measured: Rows) -> None:
    """Merge rows into the stored ones, then render the pages and the chart from those."""
    stored, merged = results.read(STORED), {}
    for figure in FIGURES:
        rows = stored.get(figure, {}) | measured.get(figure, {})
        merged[figure] = {model: rows[model] for model in MODELS if model in rows}
    results.write(STORED, json.dumps(merged, indent=1) + "\n")
    pages: dict[str, Rows] = {}
    for figure, rows in merged.items():
        if rows:
            pages.setdefault(FIGURES[figure].page, {})[figure] = rows
    for page, figures in pages.items():
        results.write(page, _rst(figures))
    _draw(merged["speed"])
