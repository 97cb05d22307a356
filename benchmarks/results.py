"""The stored figures, and the files that the docs include.

Each instruction set has a folder with its latest run, so that a run on one kind of CPU never replaces,
or is merged into, one on another. The docs include the pages of AVX-512.
"""

import json
from pathlib import Path

from . import tables
from .oracle import ROOT
from .records import Record
from .suites import SUITES, held_to_avx2

FOLDER = ROOT / "docs" / "results"
FIGURES = "benchmarks.json"
RATIOS = "ratios.json"  # of the benchmarks that write a page of their own


def own_folder() -> Path:
    import fastnorm  # only a run that is stored needs it in this process

    return FOLDER / fastnorm.runtime_info()["isa"]


def machine(record: Record) -> str:
    """Name the CPU of a record of this instruction set."""
    return f"{record['hardware']}, with {own_folder().name.upper()}"


def read(name: str) -> Record:
    path = own_folder() / name
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def write(name: str, text: str) -> None:
    own_folder().mkdir(parents=True, exist_ok=True)
    (own_folder() / name).write_text(text, encoding="utf-8")


def write_page(name: str, record: Record, text: str) -> None:
    """Write a benchmark's page, and keep its ratios for the README."""
    write(f"{name}.rst", text)
    write(RATIOS, json.dumps(read(RATIOS) | {name: {"ratios": record["ratios"]}}, indent=1) + "\n")


def store(measured: dict[str, Record]) -> None:
    """Merge suites into the stored figures, then render everything from those."""
    from . import chart  # only here is matplotlib needed

    merged = read(FIGURES) | measured
    names = [suite.name for suite in (*SUITES, *map(held_to_avx2, SUITES))]
    records = {name: merged[name] for name in names if name in merged}
    write(FIGURES, json.dumps(records, indent=1) + "\n")
    for name, record in records.items():
        write(f"{name}.rst", tables.suite_rst(record))
    write("summary.rst", tables.summary_rst(list(records.values())))
    firsts = [(record["title"], record["ratios"][0]) for record in records.values() if record["ratios"]]
    chart.draw(
        [
            (f"{suite}\n{record['title']}", record["cases"].values())
            for suite, record in firsts
            if record["contest"]
        ],
        f"fastnorm's speed-up (bar: geometric mean; dot: one case)\n{machine(next(iter(records.values())))}",
        own_folder() / "speedup.svg",
    )
