"""A detector laid out like YOLOv8n: split blocks, a feature pyramid, and a head that decodes boxes."""

import torch
from torch import nn
from torch.nn import functional

CLASSES, BINS = 80, 16
STRIDES = 8, 16, 32


def _unit(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class _Block(nn.Module):
    """Half of the channels go through pairs of 3x3 convolutions, and every stage's result is kept."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = outputs // 2, residual
        self.first, self.last = _unit(inputs, outputs, 1), _unit((2 + depth) * half, outputs, 1)
        self.pairs = nn.ModuleList(nn.Sequential(_unit(half, half), _unit(half, half)) for _ in range(depth))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for pair in self.pairs:
            parts.append(parts[-1] + pair(parts[-1]) if self.residual else pair(parts[-1]))
        return self.last(torch.cat(parts, 1))


class _Pools(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.last = _unit(channels, channels // 2, 1), _unit(2 * channels, channels, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


def _stage(inputs: int, depth: int) -> nn.Module:
    return nn.Sequential(_unit(inputs, 2 * inputs, stride=2), _Block(2 * inputs, 2 * inputs, depth, True))


def _branch(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(_unit(inputs, outputs), _unit(outputs, outputs), nn.Conv2d(outputs, outputs, 1))


def _centres(level: torch.Tensor, stride: int) -> torch.Tensor:
    """The x and y of each cell's centre, and its stride, in three rows."""
    y, x = torch.meshgrid(*(torch.arange(int(length)) + 0.5 for length in level.shape[2:]), indexing="ij")
    return torch.stack([x, y, torch.full_like(x, stride)]).flatten(1)


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_unit(3, 16, stride=2), _stage(16, 1), _stage(32, 2))
        self.middle, self.coarse = _stage(64, 2), nn.Sequential(_stage(128, 1), _Pools(256))
        self.up = nn.ModuleList([_Block(384, 128), _Block(192, 64)])
        self.halve = nn.ModuleList([_unit(64, 64, stride=2), _unit(128, 128, stride=2)])
        self.down = nn.ModuleList([_Block(192, 128), _Block(384, 256)])
        self.boxes = nn.ModuleList(_branch(channels, 4 * BINS) for channels in (64, 128, 256))
        self.classes = nn.ModuleList(_branch(channels, CLASSES) for channels in (64, 128, 256))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        fine = self.fine(x)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.up[0](torch.cat([functional.interpolate(coarse, scale_factor=2), middle], 1))
        fine = self.up[1](torch.cat([functional.interpolate(middle, scale_factor=2), fine], 1))
        middle = self.down[0](torch.cat([self.halve[0](fine), middle], 1))
        coarse = self.down[1](torch.cat([self.halve[1](middle), coarse], 1))
        levels = fine, middle, coarse
        found = [
            torch.cat([boxes(level), classes(level)], 1).flatten(2)
            for level, boxes, classes in zip(levels, self.boxes, self.classes)
        ]
        sides, scores = torch.cat(found, 2).split([4 * BINS, CLASSES], 1)
        shares = sides.reshape(len(x), 4, BINS, -1).transpose(1, 2).softmax(1)
        bins = torch.arange(BINS, dtype=x.dtype).reshape(1, BINS, 1, 1)
        before, after = functional.conv2d(shares, bins)[:, 0].chunk(2, 1)
        centres, strides = torch.cat(list(map(_centres, levels, STRIDES)), 1).split([2, 1])
        return torch.cat([centres + (after - before) / 2, before + after], 1) * strides, scores.sigmoid()
