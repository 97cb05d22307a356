"""The norms. All take moments over some axes and then an affine pass, so they share one description."""

from collections.abc import Callable
from functools import partial

import numpy as np

from fastnorm.launch.norm import running_stats
from fastnorm.operators.base import Gradients, Operator, float_like
from fastnorm.operators.norms import gradients, lowering
from fastnorm.operators.norms.description import Norm, Results, Span, infer
from fastnorm.operators.norms.forward import job, run
from fastnorm.operators.options import NormOptions, RunningUpdateOptions


def _operator(
    norm: Norm,
    gradient: Callable[..., Gradients] | None = None,
    lower: Callable[..., Results] = lowering.lower_measured,
) -> Operator[NormOptions]:
    """A norm without a `gradient` of its own computes the statistics of its input and saves them."""
    several = "residual" in norm.inputs or norm.trains
    operator = Operator[NormOptions](
        norm.name,
        partial(run, norm),
        partial(infer, norm),
        partial(gradients.through_activation, norm, gradient or gradients.measured_gradient),
        partial(lower, norm),
        job=partial(job, norm),
        saving=None if gradient else partial(gradients.run_and_save, norm),
        inputs=norm.inputs,
        keeps_inputs=True,
        replays_gradient=True,
        keeps_result=several,
        overwrites=None if several else "x",
        takes_epilogue=not several,
        takes_activation=True,
    )
    NORMS[operator] = norm
    return operator


NORMS: dict[Operator[NormOptions], Norm] = {}
_AFFINE = "weight", "bias"
LAYER_NORM = _operator(Norm("layer_norm", ("x", *_AFFINE), Span.AXES))
RMS_NORM = _operator(Norm("rms_norm", ("x", "weight"), Span.AXES, centres=False))
GROUP_NORM = _operator(Norm("group_norm", ("x", *_AFFINE), Span.GROUP))
INSTANCE_NORM = _operator(Norm("instance_norm", ("x", *_AFFINE), Span.INSTANCE))
ADD_LAYER_NORM = _operator(
    Norm("add_layer_norm", ("x", "residual", *_AFFINE), Span.AXES),
    gradients.residual_gradient,
    lowering.lower_with_residual,
)
ADD_RMS_NORM = _operator(
    Norm("add_rms_norm", ("x", "residual", "weight"), Span.AXES, centres=False),
    gradients.residual_gradient,
    lowering.lower_with_residual,
)
CHANNEL_NORM = _operator(
    Norm("channel_norm", ("x", "mean", "divisor", *_AFFINE), Span.BATCH, has_eps=False),
    gradients.channel_gradient,
    lowering.lower_channel_norm,
)
BATCH_NORM_TRAIN = _operator(
    Norm("batch_norm_train", ("x", *_AFFINE), Span.BATCH, trains=True),
    gradients.training_gradient,
    lowering.lower_training,
)
BATCH_NORM = _operator(
    Norm("batch_norm", ("x", "mean", "var", *_AFFINE), Span.BATCH),
    gradients.inference_gradient,
    lowering.lower_inference,
)


def _update_running(options: RunningUpdateOptions, *inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    old_mean, old_var, mean, var = inputs
    return running_stats.updated(old_mean, old_var, mean, var, *options)


RUNNING_UPDATE = Operator[RunningUpdateOptions](
    "update_running_stats",
    _update_running,
    lambda options, *inputs: tuple(map(float_like, _update_running(options, *inputs))),
    lower=lowering.lower_running_update,
    inputs=("running_mean", "running_var", "mean", "var"),
)
