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
    f"__{comparison}__" for comparison in "eq ne lt le gt ge".split()
}


def parameters(function):
    """Each is [name, kind] or [name, kind, repr(default)]."""
    return [
        [
            parameter.name,
            parameter.kind.name,
            *([] if parameter.default is parameter.empty else [repr(parameter.default)]),
        ]
        for parameter in inspect.signature(function).parameters.values()
    ]


def _members(kind):
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        if name in vars(object) and member is vars(object)[name]:
            continue  # Every class inherits it, so listing it would hide the loss of a class's own.
        if not name.startswith("_"):
            yield name, parameters(getattr(kind, name)) if inspect.isroutine(member) else None
        elif name == "__call__":
            yield name, parameters(member)
        elif name.startswith("__") and inspect.isroutine(member) and name not in UNLISTED:
            yield name, None  # Python fixes its arguments


def functions():
    """By name, the parameters of each function, class and method; None for any other attribute."""
    found = {"Compiled": type(fn.compile(abs))}
    for module in (fn, fn.nn, fn.nn.utils, fn.optim, fastnorm.onnx):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    listed = {}
    for name, public in found.items():
        # Only compile and load make these.
        is_called = callable(public) and name not in ("Compiled", "fastnorm.onnx.Model")
        listed[name] = parameters(public) if is_called else None
        if inspect.isclass(public):
            listed |= {f"{name}.{member}": value for member, value in _members(public)}
    return listed


def commands():
    """By command, its arguments in the same form."""
    stopped = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with stopped as parse, contextlib.suppress(SystemExit):
        fastnorm.cli.main([])
    parser = parse.call_args.args[0]
    (choices,) = (action.choices for action in parser._actions if isinstance(action.choices, dict))
    return {
        f"$ fastnorm {name}": [
            [flag, "KEYWORD_ONLY" if action.option_strings else "POSITIONAL_ONLY"]
            + ([] if action.required else [repr(action.default)])
            for action in command._actions
            for flag in action.option_strings or [action.dest]
        ]
        for name, command in choices.items()
    }
