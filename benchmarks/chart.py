"""Charts of speed-ups."""

import statistics
from collections.abc import Collection, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

WON, LOST, INK, RED_INK = "#7fb2dd", "#e8a07c", "#222222", "#c0390f"


def _ink(speed_up: float) -> str:
    return INK if speed_up >= 1 else RED_INK


def draw(rows: Sequence[tuple[str, Collection[float]]], caption: str, path: Path) -> None:
    """A bar for the geometric mean of each labelled row of speed-ups, and a dot for each of several."""
    labels, every = [label for label, _ in rows], [value for _, values in rows for value in values]
    lines = max(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(8, 0.95 + (0.08 + 0.14 * lines) * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, (_, values) in enumerate(rows):
        mean = statistics.geometric_mean(values)
        axes.barh(y, mean - 1, left=1, height=0.6, color=WON if mean >= 1 else LOST)
        if len(every) > len(rows):
            axes.scatter(list(values), [y] * len(values), 5, list(map(_ink, values)))
        style = {"size": 9, "color": _ink(mean), "transform": axes.get_yaxis_transform()}
        axes.text(1.01, y, f"{mean:.2f}x", va="center", **style)
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set_xscale("log")  # twice as fast and twice as slow get bars of one length
    axes.set_xlim(min(*every, 0.8) / 1.05, max(*every, 2) * 1.05)
    axes.xaxis.set_major_locator(LogLocator(2, (1,) if max(every) > 8 else (1, 1.5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.set_xlabel(caption, size=9)
    axes.set_yticks(range(len(rows)), labels, size=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, which keeps the file small; the same figures give the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastnorm"}):
        figure.savefig(path, metadata={"Date": None})
