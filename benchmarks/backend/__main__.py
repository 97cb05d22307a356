"""Time torch.compile with fastnorm beside eager PyTorch and Inductor, checking every result first."""

import argparse
import sys
import tempfile
import textwrap

from .. import results, tables
from ..columns import FASTNORM
from ..measure import FAILED, WRONG, Cells, complain, interleaved
from ..model import Column, Ratio
from ..models.measure import relative_error
from ..options import add_names, parsed
from ..processes import EngineError, Workers
from ..records import conditions, ratios_of
from .catalog import MODELS, USUAL

EAGER = Column("eager", "eager")
INDUCTOR = Column("Inductor", "inductor", env=(("TORCHINDUCTOR_FREEZING", "1"),))
# It traces as every backend does and then compiles nothing, so none can give a first result much sooner.
TRACING = Column("aot_eager", "aot_eager")
COLUMNS = EAGER, INDUCTOR, FASTNORM
RATIOS = Ratio("vs eager", FASTNORM, (EAGER,)), Ratio("vs Inductor", FASTNORM, (INDUCTOR,))
STALL = "fastnorm / aot_eager"
TOLERANCES = {"float32": 5e-4, "bfloat16": 5e-2}
NOTE = (
    "The weights are seeded. ResNet-50, ConvNeXt, BERT, Llama and UNet2D are saved and then loaded by "
    "``from_pretrained``, so their weights are mapped from a file, as a user's are. "
    "The inputs are contiguous, and every call is under ``no_grad``. A prompt has 32 tokens. Inductor has "
    "freezing on, which lets it fold and pack weights; it runs only float32, to save time. "
    "Results are checked against eager PyTorch's."
)
CAPTION = (
    "The seconds from ``torch.compile`` to the first result, with PyTorch's disk caches empty at the start. "
    "aot_eager and fastnorm take each model in a new process, which has imported only PyTorch and the "
    "models' libraries. Inductor keeps one process."
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backend", description=__doc__)
    add_names(parser, "--model", MODELS, "all but smollm2")
    return parsed(parser, "replace backend.rst in docs/results")


def measured(workers: Workers, name: str, rounds: int) -> tuple[Cells, Cells, list[str]]:
    """The milliseconds of a call, the seconds of the first, and why any engine has no figure."""
    model, (expected, seconds) = MODELS[name], workers.call(EAGER, "start", name)
    title, tolerance = model.title, TOLERANCES[model.dtype]
    columns = COLUMNS if model.dtype == "float32" else (EAGER, FASTNORM)
    first: Cells = {EAGER.title: seconds}
    problems: Cells = {}
    reasons: list[str] = []

    def give_up(column: Column, cell: str, why: str) -> None:
        problems[column.title] = cell
        reasons.append(tables.reason(title, column.title, cell, why))
        complain(title, column, why)

    for column in TRACING, *columns[1:]:
        try:
            if column != INDUCTOR:
                workers.call(column, "renew")
            found, first[column.title] = workers.call(column, "start", name)
        except EngineError as error:
            give_up(column, FAILED, str(error))
            continue
        if not (distance := relative_error(found, expected)) <= tolerance:
            give_up(column, WRONG, f"error {distance:.1e}, above {tolerance:.0e}")
    if TRACING.title in problems:
        first[TRACING.title] = problems.pop(TRACING.title)
    elif FASTNORM.title in first:
        first[STALL] = first[FASTNORM.title] / first[TRACING.title]
    right = [column for column in columns if column.title not in problems]
    for line in workers.call(FASTNORM, "fallbacks") if FASTNORM in right else ():
        complain(title, FASTNORM, line)
    return problems | interleaved(workers, title, right, rounds), first, reasons


def main() -> None:
    options, times, firsts, reasons = parse(), {}, {}, []
    # An empty cache, so that Inductor's first call is a first one.
    with (
        tempfile.TemporaryDirectory() as cache,
        Workers(options.threads, {"TORCHINDUCTOR_CACHE_DIR": cache}, f"{__package__}.worker") as workers,
    ):
        for name in dict.fromkeys(options.model or USUAL):
            print(f"{(title := MODELS[name].title)} ...", file=sys.stderr)
            times[title], firsts[title], why = measured(workers, name, options.rounds)
            reasons += why
        versions = workers.call(EAGER, "version")
    titles = [column.title for column in COLUMNS]
    starts = tables.grid([*titles, TRACING.title, STALL], firsts, lambda figure: f"{figure:.2f}")
    record = conditions(options.threads, versions) | {
        "title": "torch.compile",
        "note": NOTE,
        "command": "python -m benchmarks.backend",
        "rounds": options.rounds,
        "columns": titles,
        "ms": times,
        "ratios": ratios_of(RATIOS, times),
    }
    caption = textwrap.fill(CAPTION, 110)
    print(tables.suite_text(record), "", caption, *tables.aligned(starts), sep="\n")
    if options.write:
        blocks = filter(None, [caption, tables.rst_table(starts), "\n".join(reasons)])
        results.write_page("backend", record, tables.suite_rst(record) + "\n" + "\n\n".join(blocks) + "\n")
    if failed := [title for title, cells in times.items() if isinstance(cells[FASTNORM.title], str)]:
        sys.exit(f"fastnorm failed or was wrong: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
