"""A measured suite as plain data, which is what gets printed, stored and drawn."""

import datetime
import platform
import re
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import measure
from .columns import PEAK
from .model import Ratio, Suite
from .oracle import ROOT
from .processes import Workers, available_cpus

Record = dict[str, Any]


@dataclass(frozen=True)
class Score:
    """One ratio over a suite's cases."""

    mean: float
    worst: tuple[str, float]
    lost: dict[str, float]

    @classmethod
    def of(cls, by_case: dict[str, float], cost: bool = False) -> "Score":
        ranked = sorted(by_case.items(), key=lambda item: item[1], reverse=cost)
        lost = {case: value for case, value in ranked if value < 1}
        return cls(statistics.geometric_mean(by_case.values()), ranked[0], lost)


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo.read_text(), re.M)) if cpuinfo.exists() else {}
    name = fields.get("model name", platform.processor() or platform.machine())
    if "cpu family" in fields:  # a virtual machine's name may not tell the generation
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    return f"{name}, {available_cpus()} CPUs, {platform.system()}"


def commit() -> str | None:
    """The checkout's commit, if it is a git repository."""
    try:
        return subprocess.check_output(
            ["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _without_release(versions: dict[str, str]) -> dict[str, str]:
    """Keep only what follows fastnorm's number, which between releases names older code than the commit."""
    kept = versions | {"fastnorm": versions.get("fastnorm", "").partition(" ")[2]}
    return {name: version for name, version in kept.items() if version}


def conditions(threads: int, versions: dict[str, str]) -> Record:
    if checked_out := commit():
        versions = _without_release(versions)
    return {
        "date": datetime.date.today().isoformat(),
        "commit": checked_out,
        "hardware": hardware(),
        "threads": threads,
        "versions": versions | {"Python": platform.python_version()},
    }


def ratio_by_case(ratio: Ratio, rows: dict[str, measure.Cells]) -> dict[str, float]:
    found = {}
    for case, cells in rows.items():
        timed = {title: cell for title, cell in cells.items() if not isinstance(cell, str)}
        rivals = [timed[column.title] for column in ratio.rivals if column.title in timed]
        if rivals and ratio.ours.title in timed:
            speed_up = ratio.combine(rivals) / timed[ratio.ours.title]
            found[case] = 1 / speed_up if ratio.cost else speed_up
    return found


def ratios_of(ratios: Sequence[Ratio], rows: dict[str, measure.Cells]) -> list[Record]:
    return [
        {"title": ratio.title, "contest": ratio.contest, "cost": ratio.cost, "cases": by_case}
        for ratio in ratios
        if (by_case := ratio_by_case(ratio, rows))
    ]


def run(workers: Workers, suite: Suite, rounds: int, command: str) -> Record:
    rows = {case.name: measure.times(workers, case, suite.columns, rounds) for case in suite.cases}
    peaks = [
        case.flops / ms / 1e6
        for case in suite.cases
        if isinstance(ms := rows[case.name].get(PEAK.title), float)
    ]
    return {
        "title": suite.title,
        "note": suite.note,
        "command": command,
        **conditions(workers.threads, measure.versions(workers, suite.columns, rows.values())),
        "rounds": rounds,
        "columns": [
            column.title for column in suite.columns if any(column.title in r for r in rows.values())
        ],
        "ms": rows,
        "ratios": ratios_of(suite.ratios, rows),
        "sgemm_gflops": max(peaks, default=None),
    }
