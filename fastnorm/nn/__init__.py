"""Layers with PyTorch's constructor arguments and state-dict keys. They take arrays or Tensors."""

from fastnorm.nn._activations import (
    GELU,
    Dropout,
    Flatten,
    Hardswish,
    Identity,
    LeakyReLU,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
)
from fastnorm.nn._images import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d
from fastnorm.nn._linear import Embedding, Linear
from fastnorm.nn._losses import BCELoss, BCEWithLogitsLoss, CrossEntropyLoss, MSELoss
from fastnorm.nn._module import KeyReport as KeyReport
from fastnorm.nn._module import Module, ModuleList, Sequential
from fastnorm.nn._norms import BatchNorm1d, BatchNorm2d, GroupNorm, InstanceNorm2d, LayerNorm, RMSNorm
from fastnorm.nn._upsample import Upsample
from fastnorm.nn._weighted import Conv2d

__all__ = [
    "GELU",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BCELoss",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "Hardswish",
    "Identity",
    "InstanceNorm2d",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "MSELoss",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "PReLU",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Upsample",
]

# Pickles name the public place, so that the private modules are free to move.
for _name in [*__all__, "KeyReport"]:
    globals()[_name].__module__ = __name__
