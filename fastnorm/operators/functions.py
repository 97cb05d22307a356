"""The public functions. Arrays go straight to fastnorm.ops; Tensors and traced values go to an operator."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from fastnorm.arrays.arguments import ACTIVATIONS, flag, real_array
from fastnorm.jobs import batch_norms, convolution, group_norms, layer_norms, pooling
from fastnorm.jobs import resize as resizing
from fastnorm.jobs.convolver import Convolver
from fastnorm.jobs.images import has_channels_last, kernel_shape
from fastnorm.operand.syntax import Operand, leader
from fastnorm.operators import images, norms
from fastnorm.operators.base import Operator, Options, like

Function = Callable[..., Any]
# From a call's arguments by name, to an operator's inputs and options.
Translation = Callable[[Options], tuple[Sequence[Any], Options]]


def _dispatching(function: Function, on_operand: Callable[[Any, Sequence[Any], Options], Any]) -> Function:
    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        values = (*arguments, *keywords.values()) if keywords else arguments
        for value in values:
            if isinstance(value, Operand):
                return on_operand(leader(values), arguments, keywords)
        return function(*arguments, **keywords)

    call.__module__ = "fastnorm"
    return call


def _binder(function: Function) -> Callable[[Sequence[Any], Options], Options]:
    """A quick ``Signature.bind``, with the defaults filled in."""
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    positional = [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
    defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
    names = set(signature.parameters)

    def bind(arguments: Sequence[Any], keywords: Options) -> Options:
        given = dict(zip(positional, arguments), **keywords)
        named = defaults | given
        if len(given) != len(arguments) + len(keywords) or named.keys() != names:
            function(*arguments, **keywords)  # raises Python's own error
        return named

    return bind


def apply_call(operand: Any, operator: Operator, inputs: Sequence[Any], options: Options, out: Any) -> Any:
    if out is None:
        return operand._apply(operator, inputs, options)
    if not isinstance(out, Operand):
        raise TypeError(
            f"{operator.name}: beside a Tensor or a traced value, out must be one too, "
            f"not {type(out).__name__}"
        )
    result = operator.infer(
        *[like(one._array) if isinstance(one, Operand) else one for one in inputs], **options
    )
    if isinstance(result, tuple):
        results = operand._apply(operator, inputs, options)
        out[...] = results[0]
        return out, *results[1:]
    if result.dtype != out.dtype:
        raise TypeError(f"{operator.name}: out must have dtype {result.dtype}, not {out.dtype}")
    return out._update(operator, inputs, options)


def operands(
    function: str, named: Options, names: Sequence[str], optional: Sequence[str] = ("weight", "bias")
) -> list[Any]:
    """Take the inputs out of a call's arguments."""
    found = []
    for name in names:
        value = named.pop(name)
        if not (isinstance(value, Operand) or (value is None and name in optional)):
            value = real_array(function, name, value)
        found.append(value)
    return found


def _public(function: Function, operator: Operator, translate: Translation | None = None) -> Function:
    name, bind = function.__name__, _binder(function)
    pack = batch_norms.BatchNormResult._make if operator is norms.BATCH_NORM_TRAIN else lambda result: result

    def on_operand(operand: Any, arguments: Sequence[Any], keywords: Options) -> Any:
        if (result := operand._call(function, arguments, keywords)) is not NotImplemented:
            return pack(result)
        named = bind(arguments, keywords)
        out = named.pop("out", None)
        inputs, options = (
            translate(named) if translate else (operands(name, named, norms.INPUT_NAMES[name]), named)
        )
        return pack(apply_call(operand, operator, inputs, options, out))

    return _dispatching(function, on_operand)


def _without_gradient(function: Function) -> Function:
    name = f"fastnorm.{function.__name__}"
    return _dispatching(function, lambda operand, *call: operand._unsupported(name, function, *call))


def conv_options(convolver: Convolver) -> Options:
    kind, slope = convolver.activation
    return {
        "geometry": convolver.geometry,
        "algorithm": convolver.algorithm,
        "nhwc": convolver.nhwc,
        "activation": ACTIVATIONS[kind],
        "negative_slope": slope,
    }


def _conv_call(named: Options) -> tuple[Sequence[Any], Options]:
    x, weight, bias = operands("conv2d", named, ("x", "weight", "bias"))
    shown = [like(one._array) if isinstance(one, Operand) else one for one in (weight, bias)]
    return (x, weight, bias, None), conv_options(Convolver.checked("conv2d", *shown, **named))


def _plane_call(name: str, describe: Callable[..., Sequence[Any]]) -> Translation:
    def translate(named: Options) -> tuple[Sequence[Any], Options]:
        (x,), nhwc = operands(name, named, ("x",)), has_channels_last(name, named.pop("channel_axis"))
        options = {key: flag(name, key, named.pop(key)) for key in named.keys() & {"count_include_pad"}}
        axes = tuple(describe(name, kernel_shape(name, x.shape, nhwc)[2:], **named))
        return (x,), {"axes": axes, "nhwc": nhwc, **options}

    return translate


def _update_running_stats(operand: Any, arguments: Sequence[Any], keywords: Options) -> Any:
    named = _bind_update(arguments, keywords)
    inputs = operands("update_running_stats", named, ("running_mean", "running_var", "mean", "var"))
    # Running statistics are a record, so no gradient passes through them.
    inputs = [one.detach() if isinstance(one, Operand) else one for one in inputs]
    return operand._apply(norms.RUNNING_UPDATE, inputs, named)


_bind_update = _binder(batch_norms.update_running_stats)
update_running_stats = _dispatching(batch_norms.update_running_stats, _update_running_stats)

channel_norm = _public(batch_norms.channel_norm, norms.CHANNEL_NORM)
batch_norm = _public(batch_norms.batch_norm, norms.BATCH_NORM)
batch_norm_train = _public(batch_norms.batch_norm_train, norms.BATCH_NORM_TRAIN)
group_norm = _public(group_norms.group_norm, norms.GROUP_NORM)
instance_norm = _public(group_norms.instance_norm, norms.INSTANCE_NORM)
layer_norm = _public(layer_norms.layer_norm, norms.LAYER_NORM)
rms_norm = _public(layer_norms.rms_norm, norms.RMS_NORM)
add_layer_norm = _public(layer_norms.add_layer_norm, norms.ADD_LAYER_NORM)
add_rms_norm = _public(layer_norms.add_rms_norm, norms.ADD_RMS_NORM)
conv2d = _public(convolution.conv2d, images.CONV, _conv_call)
resize = _public(resizing.resize, images.RESIZE, _plane_call("resize", resizing.stretches))
max_pool2d = _public(pooling.max_pool2d, images.MAX_POOL, _plane_call("max_pool2d", pooling.sweeps))
avg_pool2d = _public(pooling.avg_pool2d, images.AVG_POOL, _plane_call("avg_pool2d", pooling.sweeps))

batch_norm_backward = _without_gradient(batch_norms.batch_norm_backward)
group_norm_backward = _without_gradient(group_norms.group_norm_backward)
instance_norm_backward = _without_gradient(group_norms.instance_norm_backward)
layer_norm_backward = _without_gradient(layer_norms.layer_norm_backward)
rms_norm_backward = _without_gradient(layer_norms.rms_norm_backward)


def _add_in_place_method(function: Function) -> None:
    on_arrays = inspect.unwrap(function)

    def method(self: Operand, *arguments: Any, **keywords: Any) -> Any:
        result = self._call_in_place(on_arrays, arguments, keywords)
        return function(self, *arguments, **keywords, out=self) if result is NotImplemented else result

    method.__doc__ = f":func:`{function.__name__}` in place."
    setattr(Operand, f"{function.__name__}_", method)


for _function in (channel_norm, batch_norm, group_norm, instance_norm, layer_norm, rms_norm):
    _add_in_place_method(_function)
