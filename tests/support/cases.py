"""One table of calls, which drives the tests of values, rules, threads and memory."""

import functools
import inspect
import math

import numpy as np
import oracles
import pytest
from arrays import Guarded, assert_within, bound_for, channels_last, compute_type, normal

import fastnorm as fn
from fastnorm.runtime import isa


def each_isa():
    """Select each instruction set in turn. Looping inside a test lets them share the oracle's answer."""
    for name in isa.AVAILABLE:
        isa.select(name)
        yield name


@functools.cache
def _positional_parameters(function):
    parameters = inspect.signature(getattr(oracles, function)).parameters.values()
    return [parameter for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]


class Case:
    """A public function with its options. It makes up the other arrays that go with any x.

    For convolution, `kernel` and `outputs` (by default, as many as the inputs) shape the weights.
    """

    def __init__(self, function, **options):
        self.function, self.options = function, options
        self.is_backward = function.endswith("_backward")
        self.is_over_axes = "layer" in function or "rms" in function
        self.takes_out = not (self.is_backward or function.startswith("add_"))
        self.takes_activation = self.takes_out and not self.is_over_axes and function not in SAMPLERS

    def __repr__(self):
        return f"{self.function}({','.join(f'{k}={v}' for k, v in self.options.items())})".replace(" ", "")

    def but(self, **options):
        return Case(self.function, **self.options | options)

    def backward(self):
        name = self.function.removeprefix("add_").removesuffix("_train") + "_backward"
        return Case(name, **self.options)

    def arguments(self, x, plain=False):
        """Keyword arguments for a call on x; if `plain`, without the optional weight and bias."""
        arguments = {"x": x} | self.options
        real, channels = compute_type(x.dtype), x.shape[arguments.get("channel_axis", 1 % x.ndim)]
        shape = (channels,)
        if self.is_over_axes:
            shape = tuple(x.shape[axis] for axis in sorted(np.atleast_1d(arguments.get("axis", -1)) % x.ndim))
        if self.function == "conv2d":
            shape = (arguments.pop("outputs", channels),)
            filters = (channels // arguments.get("groups", 1), *arguments.pop("kernel", (3, 3)))
            weight = normal(shape + filters, real, "filters") / math.sqrt(math.prod(filters))
            arguments.setdefault("weight", weight)
        if self.function == "batch_norm_backward" and arguments.get("training", True) and x.size:
            statistics = oracles.batch_norm_train(x, channel_axis=arguments.get("channel_axis", 1))[1:]
            arguments = dict(zip(("mean", "var"), (values.astype(real) for values in statistics))) | arguments
        for parameter in _positional_parameters(self.function):
            name = parameter.name
            if name in arguments or name == "size" or (plain and parameter.default is None):
                continue
            if name in ("grad", "residual"):
                arguments[name] = np.empty_like(x)
                arguments[name][...] = normal(x.shape, x.dtype, name)
            else:
                values = np.tanh(normal(shape, real, name))
                arguments[name] = values + 1.5 if name in ("var", "divisor") else values * 1.5
        return arguments

    def run(self, arguments, module=fn):
        """The results, always as a tuple."""
        results = getattr(module, self.function)(**arguments)
        return tuple(results) if isinstance(results, tuple) else (results,)

    def __call__(self, x, **overrides):
        """The first result."""
        return self.run(self.arguments(x) | overrides)[0]

    def _magnitude(self, exact, position, arguments):
        """What the rounding errors of a result are relative to."""
        if self.function == "conv2d":
            is_direct = arguments.get("algorithm") == "direct" or arguments["weight"].shape[2:] != (3, 3)
            return (2 if is_direct else 10) * (1 + np.abs(exact).max(initial=0, where=np.isfinite(exact)))
        if self.is_backward and position == 0:
            return 4 * (1 + np.abs(exact).max(initial=0, where=np.isfinite(exact)))
        if self.is_backward:
            return 4 * (math.sqrt(arguments["x"].size / exact.size) + np.abs(exact))
        return (3 if "weight" in arguments or self.function == "resize" else 1) * (1 + np.abs(exact))

    def expect(self, arguments):
        """A function that holds results, and their dtypes, to the oracle's for these arguments."""
        x, expected = arguments["x"], []
        with np.errstate(all="ignore"):
            for position, exact in enumerate(self.run(arguments, oracles)):
                is_like_x = position == 0 or self.function.startswith("add_")
                dtype = x.dtype if is_like_x else compute_type(x.dtype)
                expected.append(
                    (exact, dtype, bound_for(exact, dtype, self._magnitude(exact, position, arguments)))
                )

        def verify(results):
            label = f"{self} on {x.dtype}{x.shape}, strides {x.strides}, {isa.current()}"
            assert len(results) <= len(expected), label
            for position, (result, (exact, dtype, bound)) in enumerate(zip(results, expected)):
                assert result.dtype == dtype, label
                assert_within(result, exact, bound, f"result {position} of {label}")

        verify.shape, verify.count = expected[0][0].shape, len(expected)
        return verify

    def check(self, x, plain=False, **overrides):
        """Hold every result to the oracle, on every instruction set."""
        arguments = self.arguments(x, plain) | overrides
        verify = self.expect(arguments)
        for _ in each_isa():
            results = self.run(arguments)
            assert len(results) == verify.count
            verify(results)

    def check_guarded(self, x):
        """As `check`, with guard values round every array."""
        arguments = self.arguments(x)
        verify = self.expect(arguments)
        if self.takes_out:
            arguments["out"] = np.zeros_like(x, shape=verify.shape)
        guarded = {name: Guarded(value) for name, value in arguments.items() if isinstance(value, np.ndarray)}
        arguments |= {name: buffer.array for name, buffer in guarded.items()}
        for name in each_isa():
            if self.takes_out:
                arguments["out"][...] = np.nan
            verify(self.run(arguments))
            assert all(buffer.intact() for buffer in guarded.values()), (self, x.shape, name)


def each(cases):
    return pytest.mark.parametrize("case", list(cases), ids=repr)


SAMPLERS = ("resize", "max_pool2d", "avg_pool2d")

# All of these accept an image whose number of channels is even.
GIVEN_NORMS = [Case("channel_norm"), Case("batch_norm")]
MEASURING_NORMS = [
    Case("batch_norm_train"),
    Case("group_norm", num_groups=2),
    Case("instance_norm"),
    Case("layer_norm"),
    Case("layer_norm", axis=1),
    Case("rms_norm"),
    Case("rms_norm", axis=1),
]
NORMS = [*GIVEN_NORMS, *MEASURING_NORMS, Case("add_layer_norm"), Case("add_rms_norm")]
GRADIENTS = [*(case.backward() for case in MEASURING_NORMS), Case("batch_norm_backward", training=False)]
CONVOLUTIONS = [
    Case("conv2d", padding=1, algorithm="direct"),
    Case("conv2d", padding=1),
    Case("conv2d", kernel=(1, 1)),
    Case("conv2d", kernel=(3, 2), outputs=10, stride=2, padding=1, groups=2),
]
IMAGE_OPERATIONS = [
    *CONVOLUTIONS,
    Case("resize", scale=1.5),
    Case("resize", scale=2, mode="nearest"),
    Case("resize", scale=1.5, mode="bicubic", antialias=True),
    Case("max_pool2d", kernel_size=3, stride=1, padding=1),
    Case("avg_pool2d", kernel_size=3, stride=2, padding=1),
]
EVERYTHING = [*NORMS, *GRADIENTS, *IMAGE_OPERATIONS]


def _pieces(rows):
    """As (group, piece, element), in two pieces if the length allows."""
    return rows.reshape(len(rows), 2 - rows.shape[1] % 2, -1)


def _in_groups(rows):
    pieces = _pieces(rows)
    return pieces.reshape(1, -1, pieces.shape[2])


class Arrangement:
    """A way to lay the rows of a matrix out so that a norm takes each row as one group."""

    def __init__(self, function, memory, place, **options):
        self.function, self.memory, self.place, self.options = function, memory, place, options
        self.is_centred = "rms" not in function

    def __repr__(self):
        return f"{self.function}-{self.memory}"

    def case(self, rows):
        groups = {"num_groups": len(rows)} if self.function == "group_norm" else {}
        return Case(self.function, **self.options, **groups)

    def arguments(self, rows, **options):
        """Without weights, and with a residual of zero."""
        x = self.place(rows)
        residual = {"residual": np.zeros_like(x)} if self.function.startswith("add_") else {}
        return self.case(rows).but(**residual, **options).arguments(x, plain=True)

    def rows_of_every_length(self, dtype):
        """Lanes run along a group or across groups, according to the layout; the length is swept that way."""
        across, values = self.memory in ("columns", "last"), normal((255, 6), dtype)
        for length in range(1, 256):
            yield values[:length] if across else values[:length, :2].T.copy()

    def check(self, rows, **options):
        """Hold the output to the promised bound, on every instruction set."""
        case, arguments = self.case(rows), self.arguments(rows, **options)
        verify = case.expect(arguments)
        for _ in each_isa():
            verify(case.run(arguments)[:1])


ARRANGEMENTS = [
    Arrangement("layer_norm", "rows", np.copy),
    Arrangement("layer_norm", "columns", lambda rows: rows.T.copy(), axis=0),
    Arrangement("add_layer_norm", "rows", np.copy),
    Arrangement("group_norm", "first", _in_groups),
    Arrangement("group_norm", "last", lambda rows: channels_last(_in_groups(rows))),
    Arrangement("instance_norm", "first", lambda rows: rows[None]),
    Arrangement("instance_norm", "last", lambda rows: channels_last(rows[None])),
    Arrangement("batch_norm_train", "first", lambda rows: _pieces(rows).swapaxes(0, 1).copy()),
    Arrangement("batch_norm_train", "last", lambda rows: rows.T.copy()),
    Arrangement("rms_norm", "rows", np.copy),
    Arrangement("rms_norm", "columns", lambda rows: rows.T.copy(), axis=0),
    Arrangement("add_rms_norm", "rows", np.copy),
]
each_arrangement = pytest.mark.parametrize("arrangement", ARRANGEMENTS, ids=repr)
each_centred_arrangement = pytest.mark.parametrize(
    "arrangement", [arrangement for arrangement in ARRANGEMENTS if arrangement.is_centred], ids=repr
)
