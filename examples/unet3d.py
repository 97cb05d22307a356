"""A five-level 3-D U-Net, as in medical segmentation, with seeded weights: python examples/unet3d.py"""

import time
from itertools import pairwise

import numpy as np

import fastnorm as fn
from fastnorm import nn

INPUT_SHAPE = (1, 1, 64, 96, 96)
WIDTHS = (16, 32, 64, 128, 256)
CLASSES = 3


def level(channels: int, width: int) -> nn.Sequential:
    layers = []
    for inputs in (channels, width):
        layers += (
            nn.Conv3d(inputs, width, 3, padding=1),
            nn.InstanceNorm3d(width, affine=True),
            nn.LeakyReLU(),
        )
    return nn.Sequential(*layers)


class UNet3d(nn.Module):
    def __init__(self) -> None:
        self.encoders = nn.ModuleList(level(*sides) for sides in pairwise((1, *WIDTHS)))
        self.decoders = nn.ModuleList(level(below + width, width) for below, width in pairwise(WIDTHS[::-1]))
        self.down, self.up = nn.MaxPool3d(2), nn.Upsample(scale_factor=2, mode="trilinear")
        self.classes = nn.Conv3d(WIDTHS[0], CLASSES, 1)

    def forward(self, x: np.ndarray) -> np.ndarray:
        skips: list[np.ndarray] = []
        for encoder in self.encoders:
            skips.append(encoder(self.down(skips[-1]) if skips else x))
        x = skips.pop()
        for decoder in self.decoders:
            x = decoder(np.concatenate([self.up(x), skips.pop()], 1))
        return self.classes(x)


def main() -> None:
    np.random.seed(0)
    segment, patch = fn.compile(UNet3d().eval()), np.random.rand(*INPUT_SHAPE).astype(np.float32)
    segment(patch)
    start = time.perf_counter()
    labels = segment(patch).argmax(1)
    print(f"{time.perf_counter() - start:.2f} s; voxels of each class: {np.bincount(labels.ravel())}")


if __name__ == "__main__":
    main()
