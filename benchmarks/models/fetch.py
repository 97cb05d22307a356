"""Fetch or export the models that the cache lacks. To make one again, delete its folder."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from .cache import FOLDER, MODEL_FILE
from .catalog import MODELS


def fetch(name: str) -> None:
    from . import recipes  # only a missing model needs the exporters

    FOLDER.mkdir(parents=True, exist_ok=True)
    # The folder gets its name last, so an interrupted export leaves no half of a model.
    with tempfile.TemporaryDirectory(prefix=".", dir=FOLDER) as scratch:
        (folder := Path(scratch, name)).mkdir()
        for index, feed in enumerate(getattr(recipes, name)(folder / MODEL_FILE)):
            np.savez(folder / f"feed{index:02}.npz", **feed)
        folder.rename(FOLDER / name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.fetch", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS)} (default: all)")
    names = parser.parse_args().names or MODELS
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}")
    for name in names:
        if not (FOLDER / name).exists():
            print(f"Fetching {name} into {FOLDER}", flush=True)
            fetch(name)


if __name__ == "__main__":
    main()
