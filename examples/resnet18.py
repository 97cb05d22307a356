"""Classify a photograph with a pretrained ResNet-18: python examples/resnet18.py [IMAGE]"""

import argparse
import json
import timeit
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import fastnorm as fn
from fastnorm import nn

# What the weights were trained on: the middle 95% of the image, and ImageNet's colour statistics.
SIDE, SHORTER_SIDE = 224, 235
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
TIMED_CALLS = 20


class Block(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        self.conv1, self.bn1 = nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.relu = nn.ReLU()
        shrink = [nn.Conv2d(channels, width, 1, stride, bias=False), nn.BatchNorm2d(width)]
        self.downsample = nn.Sequential(*shrink if stride > 1 else [])

    def forward(self, x: np.ndarray) -> np.ndarray:
        y = self.relu(self.bn1(self.conv1(x)))
        return self.relu(self.bn2(self.conv2(y)) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self, weights: Mapping[str, np.ndarray] | None = None) -> None:
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.relu, self.pool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(channels, width, width // channels), Block(width, width, 1))
            for channels, width in ((64, 64), (64, 128), (128, 256), (256, 512))
        )
        self.fc = nn.Linear(512, 1000)
        if weights is not None:
            self.load_state_dict(weights)
        self.eval()

    def forward(self, x: np.ndarray) -> np.ndarray:
        x = self.pool(self.relu(self.bn1(self.conv1(x))))
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def load_weights() -> dict[str, np.ndarray]:
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def load_labels() -> dict[str, str]:
    """timm's repository names no classes; this one lists the same thousand."""
    return json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]


def sample_photograph() -> Image.Image:
    """Return scikit-learn's photograph of a Chinese tower above a lake."""
    # The import takes a second, so only those who need it pay for it.
    from sklearn.datasets import load_sample_image

    return Image.fromarray(load_sample_image("china.jpg"))


def preprocess(image: Image.Image) -> np.ndarray:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which convert() would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    square = ImageOps.fit(image.convert("RGB"), (SHORTER_SIDE, SHORTER_SIDE))
    margin = (SHORTER_SIDE - SIDE) // 2
    pixels = np.asarray(square, np.float32)[margin : margin + SIDE, margin : margin + SIDE]
    return ((pixels / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, nargs="?", help="the default is scikit-learn's china.jpg")
    path = parser.parse_args().image
    try:
        x = preprocess(Image.open(path) if path else sample_photograph())
    except OSError as error:
        parser.error(str(error))
    model, labels = fn.compile(ResNet18(load_weights())), load_labels()
    first, *later = timeit.repeat(lambda: model(x), number=1, repeat=1 + TIMED_CALLS)

    print(path or "scikit-learn's china.jpg, a Chinese tower above a lake")
    chances = fn.softmax(model(x)[0])
    for index in np.argsort(-chances)[:5]:
        print(f"{chances[index]:6.1%}  {index:3}  {labels[str(index)]}")
    info = fn.runtime_info()
    print(
        f"A call takes {np.median(later) * 1e3:.1f} ms (the median of {TIMED_CALLS}; {info['isa']}, "
        f"threads: {info['threads']}). The first, which compiles, took {first * 1e3:.0f} ms."
    )


if __name__ == "__main__":
    main()
