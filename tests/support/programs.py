"""Random NumPy programs, as source text that a failing test can print.

A program grows a statement at a time. Each is tried on the real arguments, and dropped if NumPy refuses it.
"""

import os
import warnings

import ml_dtypes
import numpy as np
import scipy.special
from arrays import DTYPES

import fastnorm as fn

SEED = int(os.environ.get("FASTNORM_TEST_SEED", "0"))
ROUNDS = float(os.environ.get("FASTNORM_TEST_ROUNDS", "1"))

FLOATS = [*map(str, DTYPES), "float32", "float32"]
WHOLE = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64".split()
# Lengths around those of vectors, and sizes that are split between threads.
LARGE = [(70_001,), (263, 257), (3, 33, 1031), (4099, 17), (2, 19, 45, 47), (1, 64, 33, 32), (2, 8, 64, 65)]
MEDIUM = [(67,), (5, 33), (17, 16), (2, 3, 65), (2, 8, 7, 9), (1, 17, 6, 5), (2, 16, 1, 4)]
_MOST_ELEMENTS, _LARGEST_VALUE = 400_000, 300

# In a statement, a is a variable, b and c are operands that broadcast against it, and the rest is in Fields.
# These round nothing.
MOVES = """
{a}.T | {a}.transpose({order}) | {a}.swapaxes({axis}, -1) | np.moveaxis({a}, {axis}, 0) | {a}.reshape({shape})
{a}.ravel() | {a}.flatten() | {a}.copy() | np.copy({a}) | {a}.squeeze() | np.expand_dims({a}, {axis})
{a}[{key}] | {a}[{key}] | {a}[{key}].copy() | {a}.T.copy() | np.flip({a}, {axis}) | {a}[..., {last_index}]
np.broadcast_to({a}, (2, *{a}.shape)) | np.broadcast_to({a}, (1, *{a}.shape)).copy() | {a}[{first_index}]
np.array_split({a}, 2, {axis})[{bit}] | np.take({a}, {index}, {axis}) | np.take({a}, {bit}) | {a}[{mask}]
np.take({a}, {bit}, {axis}) | np.repeat({a}, {count}, {axis}) | np.tile({a}, {count}) | np.tile({a}, (2, 1))
np.pad({a}, {widths}, {mode}) | np.pad({a}, {widths}, constant_values=1) | np.pad({a}, {bit}, {mode})
np.concatenate([{a}, {twin}], {axis}) | np.concatenate([{twin}, {a}, {a}], {axis}) | np.hstack([{a}, {twin}])
np.stack([{a}, {twin}], {axis}) | np.vstack([{a}, {twin}]) | np.where({condition}, {a}, {b}) | abs({a}) | -{a}
np.maximum({a}, {b}) | np.minimum({b}, {a}) | np.maximum({a}, 0) | np.clip({a}, {b}, {c}) | {a}.clip(0, 256)
{a}.max({axes}) | {a}.min({axes}) | {a}[{traced_index} % len({a})]
"""
# A small error in these stays small.
SMOOTH = """
{a} + {b} | {b} + {a} | {a} - {b} | {b} - {a} | {a} * {b} | {b} * {a} | {a} / (abs({b}) + 1.5) | {a} ** 2
{a} * {b} + {c} | np.tanh({a}) | np.exp(-abs({a} * 1.0)) | np.sqrt(abs({a} * 1.0) + 1) | np.sin({a})
np.log1p(abs({a} * 1.0)) | special.erf({a}) | special.expit({a}) | {a}.astype({float_type})
{a}.astype({float_type}) | {terms}.sum({axes}) | {terms}.mean({axes}) | {terms}.var({axes})
np.tanh({terms}).prod({axes}) | {terms} - {terms}.mean({axis}, keepdims=True) | np.outer({a}, {row})
{terms} @ {matrix} | {terms} @ {matrix} + {number} | np.dot({terms}, {matrix}) | {terms} @ {terms}.mT
{terms} @ {row} | np.dot({terms}, {row}) | np.pad({terms}, 1, {mode}).sum({axis})
"""
ON_FLOATS = """
{a} / (1 + np.exp(-{a})) | np.where({a} > 0, {a}, {a} * 0.1) | 0.5 * {a} * (1 + special.erf({a} / 2**0.5))
(e := np.exp({terms} - {terms}.max({axis}, keepdims=True))) / e.sum({axis}, keepdims=True)
({terms} - {terms}.mean({axis}, keepdims=True)) / np.sqrt({terms}.var({axis}, keepdims=True) + 0.5) * {b}
{terms} / np.sqrt(({terms} ** 2).mean(-1, keepdims=True) + 0.5) * {row} + {row}
fn.layer_norm({a}, {row}, {row}, eps=0.5) | fn.layer_norm({a} + {twin}, axis={axis}, eps=0.5)
fn.rms_norm({a}, {row}, eps=0.5) | fn.add_layer_norm({a}, {twin}, eps=0.5)[{bit}]
fn.add_rms_norm({a}, {twin}, eps=0.5)[{bit}] | fn.group_norm({a}, {count}, {channels}, eps=0.5)
fn.instance_norm({a}, eps=0.5) | fn.batch_norm_train({a}, {channels}, eps=0.5)[{bit}]
fn.batch_norm({a}, {channels}, abs({channels}), {channels}, eps=0.5, activation={activation})
fn.channel_norm({a}, {channels}, abs({channels}) + 1)
"""
ON_IMAGES = """
fn.conv2d({a}, {filters}, padding=1, stride={count}, activation={activation})
np.maximum(fn.conv2d({a}, {filters}, {channels}, padding="same") + {twin}, 0)
np.concatenate([fn.conv2d({a}, {filters}, padding="same"), {twin}], 1)
fn.max_pool2d({a}, 2) | fn.avg_pool2d({a}, 3, padding=1) | fn.resize({a}, scale=1.5, mode="bilinear")
fn.resize({a}, scale=2, mode="nearest")
"""
# These would magnify a rounding error, so they get only values that have none.
STEPS = """
{a} > {b} | {a} == {b} | {b} <= {a} | np.floor({a}) | np.sign({a}) | {a} // 2 | {a} % 3 | {a} & {b} | ~{a}
{a} ^ {b} | abs({a}).astype({whole_type}) | {a}.argmax({axis}) | {a}.argmin() | {a}.any({axes})
{a}.all({axes}) | np.logical_or({a}, {b})
"""
WRITES = """
{a} += {b} | {a} -= {b} | {a} *= {b} | {a}[{key}] = {number} | {a}[{key}] *= 2 | {a}[...] = {b}
{a}[{first_index}] = {number} | {a}[0] = {a}[-1] | np.maximum({a}, {b}, out={a}) | {a}[1:] = {a}[:-1]
{a}[{mask}] = {number} | np.multiply({twin}, {b}, out={a}) | {a} += {a}[::-1] | np.clip({a}, 0, 2, out={a})
"""
MOVES, SMOOTH, ON_FLOATS, ON_IMAGES, STEPS, WRITES = (
    text.strip().replace("\n", " | ").split(" | ")
    for text in (MOVES, SMOOTH, ON_FLOATS, ON_IMAGES, STEPS, WRITES)
)


class Unsuitable(Exception):
    pass


def values_of(x):
    return x.numpy() if isinstance(x, fn.Tensor) else np.asarray(x)


def is_float(x):
    return x.dtype in DTYPES


def random_array(rng, shape, dtype):
    """In any memory order, and sometimes with gaps or backwards."""
    order, step = rng.permutation(len(shape)), rng.choice([1, 1, 1, 1, 2, -1])
    if rng.random() < 0.5:
        order.sort()
    lengths = [shape[axis] for axis in order]
    lengths[-1:] = [length * abs(step) for length in lengths[-1:]]
    if np.dtype(dtype) in DTYPES:
        array = np.array(rng.standard_normal(lengths)).astype(dtype)
    else:
        array = np.array(
            rng.integers(-4 * (np.dtype(dtype).kind == "i"), 2 if dtype == "bool" else 5, lengths)
        )
        array = array.astype(dtype)
    return (array[..., ::step] if shape else array).transpose(np.argsort(order))


class Fields(dict):
    """What the names in one statement stand for. Each is drawn when it is first needed."""

    def __init__(self, program, name, may_round):
        super().__init__(a=name)
        self.program, self.rng, self.x, self.used = program, program.rng, program.values[name], [name]
        self.others = [
            variable for variable in program.variables if may_round or not program.epsilons[variable]
        ]
        self.pick = program.pick

    def __missing__(self, field):
        self[field] = getattr(self, f"draw_{field}")()
        return self[field]

    def constant(self, shape, dtype=None, scale=1):
        array = random_array(self.rng, shape, dtype or str(self.x.dtype))
        return self.program.constant(array if scale == 1 else (array * scale).astype(array.dtype))

    def variable(self, fits):
        found = [variable for variable in self.others if fits(self.program.values[variable])]
        if not found:
            raise Unsuitable
        self.used.append(self.pick(found))
        return self.used[-1]

    def draw_b(self):
        shape, chance = self.x.shape, self.rng.random()
        if chance < 0.25:
            return self.draw_number()
        if chance < 0.5:
            lengths = [self.pick([1, length]) for length in shape[self.rng.integers(len(shape) + 1) :]]
            return self.constant(lengths, self.pick([None, None, self.pick(FLOATS + WHOLE)]))
        return self.variable(lambda y: all(m == n or 1 in (m, n) for m, n in zip(y.shape[::-1], shape[::-1])))

    draw_c = draw_b

    def draw_terms(self):
        # NumPy's long sums of half types stall, and a compiled one may do better.
        if is_float(self.x) and self.x.dtype.itemsize == 2 and self.x.size > 64:
            return f"{self['a']}.astype('float32')"
        return self["a"] if is_float(self.x) or self.x.size <= 64 else f"{self['a']}.astype('int64')"

    def draw_key(self):
        parts = [
            self.pick([":", ":", "::-1", "1:", ":-1", "::2", "0", "-1", "None, :", str(length // 2) + ":"])
            for length in self.x.shape[: self.rng.integers(self.x.ndim + 1)]
        ]
        return ", ".join(parts + ["..."] * self.pick([0, 0, 1])) or "()"

    def indices(self, axis):
        if not self.x.size or not self.x.ndim:
            raise Unsuitable
        length = self.x.shape[axis]
        return self.program.constant(self.rng.integers(-length, length, self.pick([(), (3,), (2, 2)])), False)

    def draw_axes(self):
        several = tuple(axis for axis in range(self.x.ndim) if self.pick([0, 1]))
        return (
            f"{self.pick([None, self['axis'], self['axis'], several])}, keepdims={self.pick([True, False])}"
        )

    def draw_shape(self):
        shape = self.x.shape
        return self.pick([(-1,), shape[::-1], (*shape[:1], -1), (-1, *shape[-1:]), (1, *shape)])

    def draw_filters(self):
        channels, size = self.x.shape[1], self.pick([1, 3])
        if not 0 < channels <= 64:
            raise Unsuitable
        return self.constant((channels, channels, size, size), scale=1 / (size * channels**0.5))

    def draw_matrix(self):
        rows = max(self.x.shape[-1:], default=1)
        return self.constant(
            (rows, self.pick([1, 3, 17])), scale=max(rows, 1) ** -0.5 if is_float(self.x) else 1
        )

    def draw_twin(self):
        return self.variable(lambda y: y.shape == self.x.shape)

    def draw_traced_index(self):
        return self.variable(lambda y: y.dtype.kind in "iu" and y.size * self.x.size < _MOST_ELEMENTS)

    def draw_number(self):
        return self.pick(["2", "1", "0", "0.5", "(-1.5)", "True", "np.float32(3)"])

    def draw_axis(self):
        return int(self.rng.integers(-self.x.ndim, max(self.x.ndim, 1)))

    def draw_order(self):
        return self.rng.permutation(self.x.ndim).tolist()

    def draw_widths(self):
        return self.rng.integers(0, 3, (self.x.ndim, 2)).tolist()

    def draw_index(self):
        return self.indices(self["axis"])

    def draw_first_index(self):
        return self.indices(0)

    def draw_last_index(self):
        return self.indices(-1)

    def draw_mask(self):
        return self.program.constant(self.rng.random(self.x.shape[: self.pick([1, 2])]) < 0.6, False)

    def draw_condition(self):
        return self.constant(self.x.shape[-self.pick([1, 2]) :], "bool")

    def draw_row(self):
        return self.constant(self.x.shape[-1:])

    def draw_channels(self):
        return self.constant(self.x.shape[1:2])

    def draw_bit(self):
        return self.pick([0, 1])

    def draw_count(self):
        return self.pick([1, 2, 3])

    def draw_mode(self):
        return repr(self.pick(["constant", "edge", "reflect", "symmetric", "wrap"]))

    def draw_activation(self):
        return repr(self.pick([None, "relu", "silu", "gelu"]))

    def draw_float_type(self):
        return repr(self.pick(FLOATS))

    def draw_whole_type(self):
        return repr(self.pick(WHOLE))


class Program:
    """`function(*arguments)` returns the variables named in `results`.

    With `tensors`, that share of the arguments and constants are Tensors; with `gradients`, marked ones.
    """

    def __init__(self, seed, shapes=None, tensors=0.0, gradients=False):
        self.rng = rng = np.random.default_rng(seed)
        self._tensors, self._gradients = tensors, gradients
        self.constants, self.lines = {}, []
        shape = (
            self.pick(shapes) if shapes else [self.pick([1, 1, 2, 3, 4, 5]) for _ in range(rng.integers(5))]
        )
        if not shapes and shape and rng.random() < 0.04:
            shape[0] = 0
        dtype = self.pick(FLOATS * 2 + WHOLE)
        self.arguments = [
            self._wrapped(random_array(rng, shape, dtype)),
            self._wrapped(
                random_array(rng, shape[self.pick([0, 0, 1]) :], self.pick([dtype, dtype, *WHOLE[:3]]))
            ),
        ]
        self.variables = ["x", "y"]
        # For each variable, the coarsest rounding and the largest value that went into it.
        self.epsilons, self.scales = dict.fromkeys("xy", 0.0), dict.fromkeys("xy", 4.0)
        self.values = self._replayed()
        length = rng.integers(2, 10)
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            while len(self.lines) < length:
                self._grow()
        self.results = [self.variables[-1], *(self.pick(self.variables) for _ in range(rng.integers(3)))]
        body = [*self.lines, f"return {', '.join(self.results)},"]
        self.source = "\n    ".join(["def function(x, y):", *body])
        exec(self.source, scope := self._scope())
        self.function = scope["function"]

    def __str__(self):
        arrays = dict(zip("xy", self.arguments)) | self.constants
        lines = [
            f"{name}: {type(array).__name__} {array.dtype} {array.shape}, strides {values_of(array).strides}"
            for name, array in arrays.items()
            if name in self.source
        ]
        return "\n".join([self.source, *lines])

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def _wrapped(self, array):
        if self.rng.random() >= self._tensors:
            return array
        return fn.Tensor(array, self._gradients and is_float(array) and self.rng.random() < 0.7)

    def constant(self, array, may_be_tensor=True):
        name = f"c{len(self.constants)}"
        self.values[name] = self.constants[name] = self._wrapped(array) if may_be_tensor else array
        return name

    def _scope(self):
        return {"np": np, "fn": fn, "special": scipy.special, **self.constants}

    def _replayed(self):
        exec("\n".join(self.lines), scope := self._scope() | dict(zip("xy", self.arguments)))
        return scope

    def _is_writable(self, name):
        x = self.values[name]
        if name in "xy" or not x.size:
            return False
        return not isinstance(x, np.ndarray) or (
            x.flags.writeable
            and not any(np.may_share_memory(x, values_of(argument)) for argument in self.arguments)
        )

    def _grow(self):
        name = self.pick(self.variables[-2:] * 3 + self.variables)
        x = self.values[name]
        kinds = [MOVES] * 4 + [SMOOTH] * 4 + [STEPS] * (not self.epsilons[name])
        kinds += [WRITES] * 3 * self._is_writable(name)
        kinds += ([ON_FLOATS] * 2 + [ON_IMAGES] * 3 * (x.ndim == 4)) * is_float(x)
        kind = self.pick(kinds)
        fields = Fields(self, name, may_round=kind is not STEPS and (is_float(x) or kind is not WRITES))
        target = name if kind is WRITES else f"v{len(self.variables)}"
        try:
            template = self.pick(kind)
            line = template.format_map(fields)
            self._check_size(template, [self.values[variable] for variable in fields.used])
            line = line if kind is WRITES else f"{target} = {line}"
            exec(line, self.values)
            result = values_of(self.values[target])
            if (
                result.size > _MOST_ELEMENTS
                or result.ndim > 5
                or not (is_float(result) or result.dtype.kind in "biu")
            ):
                raise Unsuitable
            largest = float(np.abs(result.astype(float)).max(initial=0))
            if is_float(result) and not largest <= _LARGEST_VALUE:
                raise Unsuitable
        except (Unsuitable, TypeError, ValueError, IndexError, OverflowError, AttributeError, RuntimeError):
            if kind is WRITES:
                self.values = self._replayed()
            return
        self.lines.append(line)
        self.variables += [target] * (kind is not WRITES)
        epsilon = max(self.epsilons[variable] for variable in fields.used)
        if is_float(result) and (epsilon or kind not in (MOVES, STEPS)):
            involved = [result, *(self.values[variable] for variable in fields.used)]
            # On its way to a wider result, NumPy may take a small integer's root in float16.
            dtypes = [
                np.result_type(operand.dtype, np.float16) if not is_float(operand) else operand.dtype
                for operand in involved
            ]
            dtypes += [
                constant.dtype
                for key, constant in self.constants.items()
                if key in line and is_float(constant)
            ]
            epsilon = max(epsilon, *(float(ml_dtypes.finfo(dtype).eps) for dtype in dtypes))
        scale = max(largest * is_float(result), *(self.scales[variable] for variable in fields.used))
        for changed in self.variables:
            if changed == target or (
                kind is WRITES and np.may_share_memory(values_of(self.values[changed]), result)
            ):
                self.epsilons[changed] = max(epsilon, self.epsilons.get(changed, 0))
                self.scales[changed] = max(scale, self.scales.get(changed, 0))

    def _check_size(self, template, operands):
        """Before a statement runs, since it could ask for gigabytes."""
        x = operands[0]
        # NumPy checks no index into an empty array.
        if "np.take" in template and not x.size:
            raise Unsuitable
        rows = x.size // max((*x.shape[-1:], 1))
        if (".mT" in template and rows > 300) or ("outer" in template and x.size > 600):
            raise Unsuitable
        if (
            "traced_index" not in template
            and np.prod(np.broadcast_shapes(*(operand.shape for operand in operands))) > _MOST_ELEMENTS
        ):
            raise Unsuitable

    def tolerance(self, name):
        """How far a result may be from NumPy's, if fused steps round differently."""
        # NumPy's own long products drift, where their factors have gaps.
        drift = max(1, max(max(argument.shape, default=1) for argument in self.arguments) ** 0.5 / 100)
        return 4 * self.epsilons[name] * self.scales[name] * (4 * drift if self.epsilons[name] < 1e-6 else 1)
