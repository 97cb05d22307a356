"""Every public signature, as plain data."""

import argparse
import contextlib
import inspect
from unittest import mock

import fastnorm as fn
import fastnorm.cli
import fastnorm.onnx

# What every class has, and what belongs to the interpreter or to the stored samples.
UNLISTED = {*vars(object), "__getattr__", "__setstate__", "__del__"} - {
    f"__{one}__" for one in "eq ne lt le gt ge".split()
}


def parameters(function):
    """Each is [name, kind] or [name, kind, repr(default)]."""
    return [
        [one.name, one.kind.name, *([] if one.default is one.empty else [repr(one.default)])]
        for one in inspect.signature(function).parameters.values()
    ]


def _members(kind):
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        if not name.startswith("_"):
            yield name, parameters(getattr(kind, name)) if inspect.isroutine(member) else None
        elif name == "__call__":
            yield name, parameters(member)
        elif name.startswith("__") and inspect.isroutine(member) and name not in UNLISTED:
            yield name, None  # Python fixes its arguments


def functions():
    """By name, the parameters of each function, class and method; None for any other attribute."""
    found = {"Compiled": type(fn.compile(abs))}
    for module in (fn, fn.nn, fn.optim, fastnorm.onnx):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    listed = {}
    for name, one in found.items():
        # Only compile and load make these.
        is_called = callable(one) and name not in ("Compiled", "fastnorm.onnx.Model")
        listed[name] = parameters(one) if is_called else None
        if inspect.isclass(one):
            listed |= {f"{name}.{member}": value for member, value in _members(one)}
    return listed


def commands():
    """By command, its arguments in the same form."""
    stopped = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with stopped as parse, contextlib.suppress(SystemExit):
        fastnorm.cli.main([])
    parser = parse.call_args.args[0]
    (choices,) = (one.choices for one in parser._actions if isinstance(one.choices, dict))
    return {
        f"$ fastnorm {name}": [
            [flag, "KEYWORD_ONLY" if one.option_strings else "POSITIONAL_ONLY"]
            + ([] if one.required else [repr(one.default)])
            for one in command._actions
            for flag in one.option_strings or [one.dest]
        ]
        for name, command in choices.items()
    }
