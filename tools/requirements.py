"""Prints requirements from pyproject.toml, one a line. It needs nothing installed."""

import argparse
import sys
import tomllib
from pathlib import Path

settings = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))
project = settings["project"]
lists = {"build": settings["build-system"]["requires"], "run": project["dependencies"]}
lists |= project["optional-dependencies"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("lists", nargs="+", choices=lists)
parser.add_argument("--oldest", action="store_true", help="on the oldest Python, pin each to its lower bound")
arguments = parser.parse_args()

# The oldest releases have no wheels for later Pythons.
pins = arguments.oldest and project["requires-python"] == ">={}.{}".format(*sys.version_info)
for name in arguments.lists:
    for requirement in lists[name]:
        print(requirement.replace(">=", "==") if pins else requirement)
