"""Tensors that record gradients."""

import numpy as np
from arrays import FLOAT64, normal

import fastnorm as fn


def gradients(function, arrays):
    tensors = [fn.Tensor(array, requires_grad=True) for array in arrays]
    result = function(*tensors)
    result.backward(normal(result.shape, FLOAT64, "grad"))
    return [tensor.grad.numpy() for tensor in tensors]


def marked(values, dtype=np.float64):
    return fn.Tensor(np.array(values, dtype), requires_grad=True)
