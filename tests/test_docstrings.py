"""The reference of each public function is complete. `make docs` runs the examples."""

import inspect
import re
import sys

import pytest

import fastnorm as fn

COMPILED = type(fn.compile(abs))
CLASSES = [
    fn.Tensor,
    fn.PreparedConv2d,
    fn.onnx.InferenceSession,
    *(getattr(module, name) for module in (fn.nn, fn.optim) for name in module.__all__),
]
METHODS = [
    fn.Tensor.backward,
    fn.PreparedConv2d.__call__,
    fn.nn.MultiheadAttention.forward,
    COMPILED.explain,
    COMPILED.stablehlo,
]
FUNCTIONS = [
    public
    for module in (fn, fn.nn.utils, fn.onnx)
    for name in module.__all__
    if callable(public := getattr(module, name)) and not inspect.isclass(public)
]


def sections(function):
    _, *parts = re.split(r"^(\w+)\n-{3,}\n", inspect.getdoc(function) or "", flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2]))


def entries(section):
    """Returns the heading of each entry that has a description under it."""
    return re.findall(r"^(\S.*)\n +\S", section, re.MULTILINE)


def own_parameters(function):
    headings = entries(sections(function).get("Parameters", ""))
    return [
        name.lstrip("*")
        for names, _, kind in (heading.partition(" : ") for heading in headings)
        for name in names.split(", ")
        if kind or name.startswith("*")
    ]


def borrowed_parameters(function):
    """A class may refer to another one in its module for the parameters that they share."""
    if not (match := re.search(r"takes the parameters of :class:`(\w+)`", inspect.getdoc(function) or "")):
        return []
    other = getattr(sys.modules[function.__module__], match[1])
    return own_parameters(other) + borrowed_parameters(other)


def faults(function):
    found, signature = sections(function), inspect.signature(function)
    listed = own_parameters(function)
    described = listed + borrowed_parameters(function)
    taken = [name for name in signature.parameters if name != "self"]
    has_result = not inspect.isclass(function) and signature.return_annotation not in (None, "None")
    return [
        *(f"{name} lacks a type or a description" for name in taken if name not in described),
        *(f"{name} is not a parameter" for name in listed if name not in taken),
        *["there is no result"] * (has_result and not entries(found.get("Returns", ""))),
        *["there is no example"] * (">>> " not in found.get("Examples", "")),
    ]


@pytest.mark.parametrize(
    "function", FUNCTIONS + CLASSES + METHODS, ids=lambda function: function.__qualname__
)
def test_a_docstring_has_the_parameters_the_result_and_an_example(function):
    assert faults(function) == []


def test_each_kind_of_gap_is_found():
    def function(x, y, untyped, bare, missing) -> int:
        """Do nothing.

        Parameters
        ----------
        x, y, stale : int
            Some numbers.
        untyped
            Another number.
        bare : int
        """

    assert faults(function) == [
        *(f"{name} lacks a type or a description" for name in ("untyped", "bare", "missing")),
        "stale is not a parameter",
        "there is no result",
        "there is no example",
    ]
