"""Optimizers with PyTorch's arguments, parameter groups and state dicts."""

from fastnorm.optim._adam import Adam, AdamW
from fastnorm.optim._optimizer import Optimizer
from fastnorm.optim._sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]

# Pickles name the public place, so that the private modules are free to move.
for _name in __all__:
    globals()[_name].__module__ = __name__
