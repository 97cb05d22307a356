"""A user's own code, which the pickles in tests/stored name. Nothing here may be renamed or changed."""

import numpy as np

import fastnorm as fn


def plain(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


@fn.compile
def decorated(x):
    return fn.rms_norm(x) * 2


class Block(fn.nn.Module):
    def __init__(self):
        self.layers = fn.nn.ModuleList([fn.nn.Conv2d(4, 4, 3, padding=1), fn.nn.GroupNorm(2, 4)])
        self.tied, self.offset, self.scale = self.layers[0], fn.Tensor(np.float32([3])), 0.5

    def forward(self, x):
        return self.tied(self.layers[1](self.layers[0](x))) * self.scale + self.offset


class CompiledBlock(Block):
    @fn.compile
    def forward(self, x):
        return x + Block.forward(self, x)
