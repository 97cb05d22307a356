"""Every call that a release took is still taken, and means the same, unless it is listed here."""

import json
from pathlib import Path

import pytest
import signatures

import fastnorm as fn

ONLY, EITHER, KEYWORD = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY"
# The parameters that were changed on purpose, by the release that had them.
COMMANDS = {f"$ fastnorm {name}": ["--memory-limit"] for name in ("run", "explain", "profile")}
INTENDED_BREAKS = {
    "0.1.0": {"fastnorm.onnx.load": ["memory_limit"], **COMMANDS},
    "0.2.0": {
        # The second names are gone, and so the first ones have no default.
        # The default memory limit follows the process's memory.
        "fastnorm.onnx.InferenceSession": ["path_or_bytes", "source", "memory_limit"],
        "fastnorm.onnx.InferenceSession.run": ["input_feed", "feed"],
        "fastnorm.onnx.Model.run": ["input_feed", "feed"],
        "fastnorm.onnx.load": ["path_or_bytes", "source", "memory_limit"],
        **COMMANDS,
    },
}


def breaks(old, new):
    """The parameters that are lost, moved or changed, and the new ones that must be given."""
    found, matched = [], []
    for place, (name, kind, *default) in enumerate(old):
        if kind == KEYWORD:
            now = [
                parameter for parameter in new if parameter[0] == name and parameter[1] in (KEYWORD, EITHER)
            ]
        elif kind.startswith("VAR"):
            now = [
                parameter
                for parameter in (new[place : place + 1] if kind == "VAR_POSITIONAL" else new)
                if parameter[1] == kind
            ]
        elif kind == ONLY or name == "self":
            now = [parameter for parameter in new[place : place + 1] if parameter[1] in (ONLY, EITHER)]
        else:
            now = [parameter for parameter in new[place : place + 1] if parameter[:2] == [name, EITHER]]
        matched += now
        if not now or (default and now[0][2:] != default):
            found.append(name)
    return found + [
        parameter[0]
        for parameter in new
        if parameter not in matched and len(parameter) == 2 and "VAR" not in parameter[1]
    ]


@pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda folder: folder.name
)
def test_no_signature_of_a_release_is_broken(folder):
    released = json.loads((folder / "signatures.json").read_text())
    current = signatures.functions() | signatures.commands()
    assert [name for name in released if name not in current] == []
    for name, old in released.items():
        function = name.replace("Tensor.", "").removesuffix("_")
        if name.endswith("_norm_") and folder.name == "0.1.0":
            # It passed all that it got on to the function, between x and out.
            released[name] = [old[0], *released[function][1:-1]]
    broken = {name: breaks(old, current[name] or []) for name, old in released.items() if old is not None}
    assert {name: found for name, found in broken.items() if found} == INTENDED_BREAKS.get(folder.name, {})


def test_a_lost_comparison_is_no_longer_listed(monkeypatch):
    before = signatures.functions()
    monkeypatch.setattr(fn.Tensor, "__lt__", object.__lt__)
    assert before.keys() - signatures.functions().keys() == {"fastnorm.Tensor.__lt__"}


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (lambda x, y=1, more=0, *, z=2, other=3: 0, []),
        (lambda x=0, y=1, z=2: 0, []),
        (lambda a, y=1, *, z=2: 0, ["x", "a"]),
        (lambda x, more=0, y=1, *, z=2: 0, ["y"]),
        (lambda x, *, y=1, z=2: 0, ["y"]),
        (lambda x, y=5, *, z=2: 0, ["y"]),
        (lambda x, y=1, *, z: 0, ["z"]),
        (lambda x, y=1: 0, ["z"]),
        (lambda x, y=1, *, z=2, needed: 0, ["needed"]),
    ],
)
def test_what_counts_as_a_break(changed, expected):
    assert breaks(signatures.parameters(lambda x, y=1, *, z=2: 0), signatures.parameters(changed)) == expected
