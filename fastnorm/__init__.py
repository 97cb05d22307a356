"""Fast CPU kernels for normalization, convolution and resize."""

from typing import TYPE_CHECKING

from fastnorm import _imports, _old_names, nn, optim  # noqa: F401
from fastnorm.functional import (
    add_layer_norm,
    add_rms_norm,
    attention,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    batch_norm,
    batch_norm_backward,
    batch_norm_train,
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    channel_norm,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    cross_entropy,
    group_norm,
    group_norm_backward,
    instance_norm,
    instance_norm_backward,
    layer_norm,
    layer_norm_backward,
    linear,
    log_softmax,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    mse_loss,
    resize,
    resize_image,
    rms_norm,
    rms_norm_backward,
    softmax,
    update_running_stats,
)
from fastnorm.functional.batch_norms import BatchNormResult as BatchNormResult
from fastnorm.graph.compiled import compile
from fastnorm.prepared import PreparedConv2d
from fastnorm.runtime import runtime_info
from fastnorm.runtime.memory import release_memory
from fastnorm.runtime.threads import get_num_threads, set_num_threads
from fastnorm.tensor.modes import no_grad
from fastnorm.tensor.tensor import Tensor

__version__ = "0.3.0"
__all__ = [
    "PreparedConv2d",
    "Tensor",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_train",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "channel_norm",
    "compile",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross_entropy",
    "get_num_threads",
    "group_norm",
    "group_norm_backward",
    "instance_norm",
    "instance_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "linear",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mse_loss",
    "nn",
    "no_grad",
    "optim",
    "release_memory",
    "resize",
    "resize_image",
    "rms_norm",
    "rms_norm_backward",
    "runtime_info",
    "set_num_threads",
    "softmax",
    "update_running_stats",
]

# Pickles name the public place, so that the private modules are free to move.
for _name in {*__all__, "BatchNormResult"} - {"nn", "optim"}:
    globals()[_name].__module__ = __name__

if TYPE_CHECKING:
    # A checker that saw __getattr__ would take any misspelt name.
    from fastnorm import onnx as onnx
else:

    def __getattr__(name: str) -> object:
        # It needs an optional package, so it loads on first use.
        if name == "onnx":
            return _imports.load("fastnorm.onnx")
        raise AttributeError(f"module 'fastnorm' has no attribute {name!r}")
