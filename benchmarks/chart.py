"""The chart of speed-ups: a bar for each suite's geometric mean, and a dot for each case."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from .records import Record, Score


def draw(records: Sequence[Record], path: Path) -> None:
    figure = Figure(figsize=(8, 0.8 + 0.36 * len(records)), layout="constrained")
    axes = figure.subplots()
    labels = []
    for y, record in enumerate(records):
        ratio = record["ratios"][0]
        values, mean = list(ratio["cases"].values()), Score.of(ratio["cases"]).mean
        axes.barh(y, mean - 1, left=1, height=0.6, color="#7fb2dd" if mean >= 1 else "#e8a07c")
        axes.plot(values, [y] * len(values), ".", color="#222222", markersize=4)
        axes.text(1.01, y, f"{mean:.2f}x", va="center", size=9, transform=axes.get_yaxis_transform())
        labels.append(f"{record['title']}\n{ratio['title']}")
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.set_xscale("log")  # twice as fast and twice as slow get bars of one length
    axes.xaxis.set_major_locator(LogLocator(base=2))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.set_xlabel("fastnorm's speed-up (bar: geometric mean; dot: one case)", size=9)
    axes.set_yticks(range(len(records)), labels, size=8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, which keeps the file small; the same figures give the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastnorm"}):
        figure.savefig(path, metadata={"Date": None})
