"""Time SmolLM2's prompt and tokens beside llama.cpp and ONNX Runtime, checking every result first."""

import argparse
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx

from .. import results, tables
from ..columns import FASTNORM, ONNXRUNTIME
from ..measure import WRONG, Cells, complain, interleaved
from ..model import Column, Ratio
from ..models.cache import FOLDER, path_of
from ..models.measure import relative_error
from ..options import add_names, parsed
from ..processes import Workers
from ..records import conditions, ratios_of


class Format(NamedTuple):
    title: str
    model: str  # among the real models
    gguf: str


class Case(NamedTuple):
    title: str
    earlier: int
    tokens: int


FORMATS = {
    "float": Format("unquantized", "smollm2_genai", "f16"),
    "int4": Format("4 bits", "smollm2_genai_int4", "q4_0"),
}
CASES = {
    "prompt": Case("a prompt of 512", 0, 512),
    "short": Case("a token after 64", 64, 1),
    "long": Case("a token after 2,000", 2000, 1),
}
LLAMAS = Column("llama.cpp", "llama"), Column("llama.cpp flash", "llama", "flash")
COLUMNS = ONNXRUNTIME, *LLAMAS, FASTNORM
RATIOS = (Ratio("vs the fastest peer", FASTNORM, (ONNXRUNTIME, *LLAMAS)),)
# llama.cpp rounds its caches and its layers' inputs to float16.
TOLERANCE, LLAMA_TOLERANCE = 5e-4, 5e-2
STALL_PROMPT = 64
NOTE = (
    "fastnorm and ONNX Runtime run onnxruntime-genai's builds through ``run``, which returns new caches in "
    "float32 and the logits of every token. The unquantized weights are exactly bfloat16, and fastnorm "
    "keeps them so. llama.cpp has weights in F16 or Q4_0, adds to a float16 cache in place and computes "
    "only the last token's logits; *flash* is with flash attention. Logits are checked against ONNX "
    "Runtime's on the unquantized file. In 4 bits, an engine may have twice the error of ONNX Runtime."
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    add_names(parser, "--format", FORMATS)
    add_names(parser, "--case", CASES)
    return parsed(parser, "replace decoding.rst in docs/results")


def _workers(threads: int) -> Workers:
    return Workers(threads, module=f"{__package__}.worker")


def _load(workers: Workers, column: Column, weights: Format) -> dict[str, str]:
    path = path_of(weights.model)
    names = [output.name for output in onnx.load(path, load_external_data=False).graph.output]
    if column in LLAMAS:
        path = FOLDER / "smollm2_gguf" / f"{weights.gguf}.gguf"
    return workers.call(column, "load", path, workers.threads, column.variant, names)


def _logits(workers: Workers, column: Column, case: Case) -> np.ndarray:
    """Their mean has no effect on the choice of a token."""
    logits = workers.call(column, "start", case.earlier, case.tokens)
    return logits - logits.mean()


def _expected(cases: Sequence[Case], threads: int) -> dict[Case, np.ndarray]:
    with _workers(threads) as workers:
        _load(workers, ONNXRUNTIME, FORMATS["float"])
        return {case: _logits(workers, ONNXRUNTIME, case) for case in cases}


def _measured(workers: Workers, title: str, case: Case, expected: np.ndarray, rounds: int) -> Cells:
    errors = {column: relative_error([_logits(workers, column, case)], [expected]) for column in COLUMNS}
    problems: Cells = {}
    for column, error in errors.items():
        tolerance = max(LLAMA_TOLERANCE if column in LLAMAS else TOLERANCE, 2 * errors[ONNXRUNTIME])
        if not error <= tolerance:
            problems[column.title] = WRONG
            complain(title, column, f"error {error:.1e}, above {tolerance:.1e}")
    right = [column for column in COLUMNS if column.title not in problems]
    return problems | interleaved(workers, title, right, rounds)


def main() -> None:
    options = parse()
    expected = _expected([CASES[name] for name in options.case or CASES], options.threads)
    times: dict[str, Cells] = {}
    stalls: dict[str, Cells] = {}
    versions: dict[str, str] = {}
    for weights in (FORMATS[name] for name in dict.fromkeys(options.format or FORMATS)):
        with _workers(options.threads) as workers:
            for column in COLUMNS:
                versions |= _load(workers, column, weights)
            stalls[weights.title] = {
                column.title: 1e3 * workers.call(column, "stall", STALL_PROMPT) for column in COLUMNS
            }
            for case, logits in expected.items():
                print(f"{(title := f'{weights.title}, {case.title}')} ...", file=sys.stderr)
                times[title] = _measured(workers, title, case, logits, options.rounds)
    titles = [column.title for column in COLUMNS]
    record = conditions(options.threads, versions) | {
        "title": "Decoding with SmolLM2-135M",
        "note": NOTE,
        "command": "python -m benchmarks.decoding",
        "rounds": options.rounds,
        "columns": titles,
        "ms": times,
        "ratios": ratios_of(RATIOS, times),
    }
    grid = tables.grid(titles, stalls, lambda milliseconds: f"{milliseconds:.1f}")
    caption = "How much longer than later ones the first token after a prompt takes, in milliseconds:"
    print(tables.suite_text(record), "", caption, *tables.aligned(grid), sep="\n")
    if options.write:
        results.write_page(
            "decoding", record, f"{tables.suite_rst(record)}\n{caption}\n\n{tables.rst_table(grid)}\n"
        )
    if failed := [title for title, cells in times.items() if isinstance(cells[FASTNORM.title], str)]:
        sys.exit(f"fastnorm failed or was wrong: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
