"""The examples' networks in PyTorch, under the same state-dict keys."""

import torch
from torch import nn
from torch.nn import functional


def twin(module):
    """PyTorch's layer for each of ours, with the same state."""
    kind = type(module).__name__
    if kind in FORWARDS:
        made = type(kind, (nn.Module,), {"forward": FORWARDS[kind]})()
        for name, child in vars(module).items():
            if hasattr(child, "state_dict"):
                setattr(made, name, twin(child))
    elif kind in ("Sequential", "ModuleList"):
        made = getattr(nn, kind)().extend(nn.Sequential(*map(twin, module)))
    else:
        # A layer's repr is its constructor call.
        made = eval(repr(module).replace(", unbiased_running_var=True", ""), vars(nn).copy())
        made.load_state_dict({key: torch.tensor(array) for key, array in module.state_dict().items()})
    return made.train(module.training)


def _block(self, x):
    y = self.bn1(self.conv1(x)).relu_()
    return self.bn2(self.conv2(y)).add_(self.downsample(x)).relu_()


def _resnet(self, x):
    x = self.pool(self.bn1(self.conv1(x)).relu_())
    x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
    return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


def _unet(self, x):
    skips, bilinear = [], {"mode": "bilinear", "align_corners": True}
    for encoder, reducer in zip(self.encoders, self.reducers):
        skips.append(encoder(x))
        x = reducer(skips[-1])
    summary = functional.interpolate(self.over_height(x.mean(2, keepdim=True)), x.shape[2:], **bilinear)
    x = self.bottleneck(torch.cat([summary, *(branch(x) for branch in self.branches)], 1))
    for decoder in self.decoders:
        x = decoder(torch.cat([functional.interpolate(x, scale_factor=2, **bilinear), skips.pop()], 1))
    return self.mask(x)


def _unet3d(self, x):
    skips = []
    for encoder in self.encoders:
        skips.append(encoder(self.down(skips[-1]) if skips else x))
    x = skips.pop()
    for decoder in self.decoders:
        x = decoder(torch.cat([self.up(x), skips.pop()], 1))
    return self.classes(x)


FORWARDS = {"UNet3d": _unet3d, "Block": _block, "ResNet18": _resnet, "UNet": _unet}
