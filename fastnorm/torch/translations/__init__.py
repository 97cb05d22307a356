"""A function for each ATen operator that fastnorm runs, written in NumPy's syntax on traced values."""

from fastnorm.torch.translations import arithmetic, layers, reductions, shapes, windows

__all__ = ["DECOMPOSED", "arithmetic", "layers", "reductions", "shapes", "windows"]

# PyTorch writes these in terms of operators that have a translation.
DECOMPOSED = """
    addcdiv addcmul celu channel_shuffle elu glu hardshrink heaviside isneginf isposinf lerp
    log_sigmoid_forward logaddexp logit logsumexp mish nan_to_num pixel_shuffle pixel_unshuffle roll softplus
    softshrink threshold _weight_norm_interface xlogy
""".split()
