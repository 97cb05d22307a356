"""The PyTorch backend uses PyTorch's private names in one file only. This test needs no PyTorch."""

import ast
from pathlib import Path

import fastnorm

BACKEND = Path(fastnorm.__file__).parent / "torch"
# These belong to NamedTuple and to fastnorm's Tracer.
OUR_OWN = {"_replace", "_trace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in OUR_OWN:
            if not ast.unparse(node.value).endswith(("self", "aten")):
                yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*filter(None, getattr(node, "module", "").split(".")), *alias.name.split(".")]
                if path[0] == "torch" and any(map(is_private, path)):
                    yield ".".join(path)


def test_only_compat_has_private_names():
    users = {path.name for path in BACKEND.rglob("*.py") if any(private_names(ast.parse(path.read_bytes())))}
    assert users == {"_compat.py"}
