"""Time fastnorm on real models beside its peers, checking every result against ONNX Runtime's."""

import argparse
import sys
from subprocess import CalledProcessError

from ..columns import FAST, FASTNORM
from ..measure import FAILED, WRONG
from ..options import add_names, parsed
from ..processes import EngineError
from . import report
from .cache import FOLDER
from .catalog import MODELS
from .figures import FIGURES, HIGH, INT8
from .measure import Trial


def parse() -> argparse.Namespace:
    cache = f"The models are kept in {FOLDER}; FASTNORM_BENCH_MODELS names another folder."
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__, epilog=cache)
    add_names(parser, "--model", MODELS)
    add_names(parser, "--figure", FIGURES)
    return parsed(parser, "merge the rows into those in docs/results")


def main() -> None:
    options = parse()
    measured: report.Rows = {figure: {} for figure in options.figure or FIGURES}
    failed = []
    for name in dict.fromkeys(options.model or MODELS):
        print(f"{MODELS[name].title} ...", file=sys.stderr)
        try:
            rows = Trial(name, options.threads).rows(list(measured), options.rounds)
        except (CalledProcessError, EngineError) as error:
            print(f"! {name} could not be measured: {error}", file=sys.stderr)
            failed.append(name)
            continue
        for figure, row in rows.items():
            measured[figure][name] = row
        for column in (HIGH, FASTNORM, FAST, INT8):
            faults = {FAILED} if MODELS[name].chaotic and column in (FAST, INT8) else {FAILED, WRONG}
            if faults & {row["cells"].get(column.title) for row in rows.values()}:
                failed.append(f"{name} ({column.title})")
        if options.write:
            report.store(measured)
    print(report.text(measured, options.threads) or "No figure was measured.")
    if failed:
        sys.exit(f"Not measured, or fastnorm failed or was wrong: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
