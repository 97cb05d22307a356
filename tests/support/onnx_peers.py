"""Exports from PyTorch, and ONNX Runtime's answers."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from arrays import assert_within

import fastnorm as fn

onnxruntime.set_default_logger_severity(3)


def export(module, x, path, dynamo=False, free_axes=(), **options):
    """The new exporter puts the weights in a file of their own."""
    if dynamo:
        options["dynamic_shapes"] = [dict.fromkeys(free_axes, torch.export.Dim.AUTO)]
    else:
        options["dynamic_axes"] = {"x": list(free_axes)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            (torch.tensor(x),),
            path,
            input_names=["x"],
            dynamo=dynamo,
            verbose=False,
            **options,
        )
    return path


def checked_against_runtime(source, *feeds):
    """The explanation for the last feed, of a model that agrees with ONNX Runtime on each."""
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    model, session = fn.onnx.load(source), onnxruntime.InferenceSession(source)
    for feed in feeds:
        for found, expected in zip(model.run(None, feed), session.run(None, feed), strict=True):
            assert found.dtype == expected.dtype and found.flags.c_contiguous and found.flags.writeable
            assert_within(found, expected, 1e-4 * (1 + np.abs(expected)))
    return model.explain(feeds[-1])
