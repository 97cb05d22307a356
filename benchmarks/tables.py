"""Records as text for the terminal and as reStructuredText for the docs."""

import textwrap
from collections.abc import Callable, Mapping, Sequence

from .columns import LEGEND
from .measure import Cells
from .records import Record, Score

Rows = list[list[str]]


def milliseconds(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def grid(columns: Sequence[str], rows: Mapping[str, Cells], show: Callable[[float], str]) -> Rows:
    """A heading, then a row for each case."""

    def text(cell: float | str) -> str:
        return cell if isinstance(cell, str) else show(cell)

    body = [[case, *(text(cells.get(title, "n/a")) for title in columns)] for case, cells in rows.items()]
    return [["case", *columns], *body]


def aligned(rows: Rows) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]


def rst_table(rows: Rows) -> str:
    lines = (", ".join(f'"{cell}"' for cell in row) for row in rows)
    return ".. csv-table::\n   :header-rows: 1\n\n" + textwrap.indent("\n".join(lines), "   ")


def rst(*blocks: str) -> str:
    """A fragment with no heading, so that a page can include it at any depth."""
    parts = [".. Written by the benchmarks; do not edit.", *filter(None, blocks)]
    return "\n\n".join(part if part.startswith((".. ", "- ")) else _wrap(part) for part in parts) + "\n"


def _wrap(text: str) -> str:
    return textwrap.fill(text, 110, break_on_hyphens=False)


def provenance(record: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    when = record["date"] + (f", at commit {commit}," if (commit := record.get("commit")) else "")
    return f"Measured on {when} on {record['hardware']}; threads: {record['threads']}. {versions}."


def reason(case: str, column: str, cell: str, why: str) -> str:
    """A list item that says why a cell has no figure."""
    return (
        f"- {case}, {column}: {cell}. ``{textwrap.shorten(why.replace('`', ''), 200, placeholder=' ...')}``"
    )


def _suite_rows(record: Record, ratio_titles: Sequence[str]) -> Rows:
    rows = grid(record["columns"], record["ms"], milliseconds)
    for title, ratio in zip(ratio_titles, record["ratios"]):
        rows[0].append(title)
        for row in rows[1:]:
            row.append(f"{ratio['cases'][row[0]]:.2f}" if row[0] in ratio["cases"] else "n/a")
    return rows


def _verdict(ratio: Record) -> str:
    score = Score.of(ratio["cases"], ratio.get("cost", False))
    text = (
        f"{ratio['title']}: geometric mean {score.mean:.2f}x, worst {score.worst[1]:.2f}x ({score.worst[0]})."
    )
    if ratio["contest"]:
        lost = "; ".join(f"{case} ({value:.2f}x)" for case, value in score.lost.items())
        text += f" Lost: {lost or 'none'}."
    return text


def _verdicts(ratio: Record) -> list[str]:
    """One for all the cases, or one for each of the ratio's named `groups` of them."""
    if "groups" not in ratio:
        return [_verdict(ratio)]
    return [
        _verdict(ratio | {"title": f"{ratio['title']}, {group}", "cases": cases})
        for group, members in ratio["groups"].items()
        if (cases := {case: value for case, value in ratio["cases"].items() if case in members})
    ]


def _peak(record: Record) -> str:
    rate = record.get("sgemm_gflops")
    return f"Peak FMA rate, taken from a large sgemm: {rate:.0f} GFLOP/s." if rate else ""


def suite_text(record: Record, unit: str = "ms") -> str:
    marks = [f"[{i + 1}]" for i in range(len(record["ratios"]))]
    verdicts = [f"{mark} {line}" for mark, ratio in zip(marks, record["ratios"]) for line in _verdicts(ratio)]
    heading = f"{record['title']} ({unit}; threads: {record['threads']})"
    return "\n".join(filter(None, [heading, *aligned(_suite_rows(record, marks)), *verdicts, _peak(record)]))


def table_and_verdicts(record: Record) -> tuple[str, str]:
    rows = _suite_rows(record, [ratio["title"] for ratio in record["ratios"]])
    return rst_table(rows), "\n".join(f"- {line}" for ratio in record["ratios"] for line in _verdicts(ratio))


def suite_rst(record: Record) -> str:
    legend = "".join(f" *{title}*: {LEGEND[title]}." for title in record["columns"] if title in LEGEND)
    side = "below" if all(ratio.get("cost") for ratio in record["ratios"]) else "above"
    return rst(
        *table_and_verdicts(record),
        f"Times are in milliseconds, each the best median of {record['rounds']} rounds; "
        f"a ratio {side} 1 means that fastnorm is faster.{legend} {_peak(record)} {record['note']}",
        f"{provenance(record)} Command: ``{record['command']}``.",
    )


def summary_rows(records: Sequence[Record]) -> Rows:
    rows = [["suite", "ratio", "geometric mean", "worst case", "cases lost"]]
    for record in records:
        for ratio in record["ratios"]:
            if ratio["contest"]:
                score = Score.of(ratio["cases"])
                lost = f"{len(score.lost)} of {len(ratio['cases'])}"
                rows.append(
                    [record["title"], ratio["title"], f"{score.mean:.2f}x", f"{score.worst[1]:.2f}x", lost]
                )
    return rows


def summary_rst(records: Sequence[Record]) -> str:
    machines = dict.fromkeys(f"{record['hardware']}; threads: {record['threads']}" for record in records)
    return rst(
        rst_table(summary_rows(records)),
        "fastnorm takes NCHW input and allocates its result. ONNX Runtime, OpenVINO and ncnn reuse their "
        "result's memory, and PyTorch's better layout counts. Inputs start on a cache line. "
        f"Measured on {' and on '.join(machines)}.",
    )
