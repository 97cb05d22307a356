"""One stage of a vocal separator's U-Net, with seeded weights: python examples/unet.py"""

import time

import numpy as np

import fastnorm as fn
from fastnorm import nn

INPUT_SHAPE = (1, 16, 336, 256)
WIDTHS = (32, 64, 128, 256)


def unit(channels: int, width: int, size: int, stride: int = 1, leaky: bool = False) -> nn.Sequential:
    convolution = nn.Conv2d(channels, width, size, stride, size // 2, bias=False)
    return nn.Sequential(
        convolution, nn.BatchNorm2d(width), nn.LeakyReLU(inplace=True) if leaky else nn.ReLU(inplace=True)
    )


def dilated(width: int, dilation: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(width, width, 3, 1, dilation, dilation, width, bias=False), unit(width, width, 1)
    )


class UNet(nn.Module):
    def __init__(self) -> None:
        last = WIDTHS[-1]
        self.encoders = nn.ModuleList(unit(width // 2, width, 3, leaky=True) for width in WIDTHS)
        self.reducers = nn.ModuleList(unit(width, width, 3, 2, leaky=True) for width in WIDTHS)
        self.over_height = unit(last, last, 1)
        self.branches = nn.ModuleList([unit(last, last, 1), *(dilated(last, step) for step in (4, 8, 16))])
        self.bottleneck = unit(5 * last, 2 * last, 1)
        self.decoders = nn.ModuleList(unit(3 * width, width, 3) for width in reversed(WIDTHS))
        self.mask = nn.Sequential(nn.Conv2d(WIDTHS[0], 2, 1, bias=False), nn.Sigmoid())

    def forward(self, x: np.ndarray) -> np.ndarray:
        skips = []
        for encoder, reducer in zip(self.encoders, self.reducers):
            skips.append(encoder(x))
            x = reducer(skips[-1])
        summary = fn.resize(self.over_height(x.mean(2, keepdims=True)), x.shape[2:], align_corners=True)
        x = self.bottleneck(np.concatenate([summary, *(branch(x) for branch in self.branches)], 1))
        for decoder in self.decoders:
            x = decoder(np.concatenate([fn.resize(x, scale=2, align_corners=True), skips.pop()], 1))
        return self.mask(x)


def seeded_unet() -> UNet:
    """Weights that keep the activations near unit size, as trained ones do."""
    model, rng = UNet().eval(), np.random.default_rng(0)
    state = model.state_dict()
    for key, array in state.items():
        if array.ndim == 4:
            state[key] = rng.normal(0, (2 / array[0].size) ** 0.5, array.shape)
        elif array.ndim == 1:
            state[key] = array + rng.uniform(-0.2, 0.2, array.shape)
    model.load_state_dict(state)
    return model


def main() -> None:
    model, x = seeded_unet(), np.random.default_rng(1).standard_normal(INPUT_SHAPE, np.float32)
    compiled = fn.compile(model)
    print(compiled.explain(x))
    for name, run in (("layer by layer", model), ("compiled", compiled)):
        run(x)
        start = time.perf_counter()
        mask = run(x)
        print(f"{name}: {1e3 * (time.perf_counter() - start):.0f} ms; mean of the mask {mask.mean():.5f}")


if __name__ == "__main__":
    main()
