"""Every layer, with arguments and the shape of an input."""

import pytest

SIGNAL, IMAGE, VOLUME = (3, 4, 11), (3, 4, 9, 8), (2, 4, 5, 6, 4)
LAYERS = [
    ("Conv2d", (4, 6, 3), {"padding": "same"}, IMAGE),
    ("Conv2d", (4, 6, (3, 2), 2, 1, (1, 2), 2, False), {}, IMAGE),
    *(
        ("Conv2d", (4, 2, 3), {"padding": (1, 2), "padding_mode": mode}, IMAGE)
        for mode in ("reflect", "replicate", "circular")
    ),
    ("Conv2d", (4, 6, 1), {}, IMAGE[1:]),
    ("Conv1d", (4, 6, 3, 2), {"padding": 2, "padding_mode": "reflect"}, SIGNAL),
    ("Conv1d", (4, 6, 4), {"padding": "same"}, SIGNAL[1:]),
    ("Conv3d", (4, 6, 3), {"padding": 1}, VOLUME),
    ("Conv3d", (4, 2, (1, 2, 3)), {"padding": (0, 1, 2), "padding_mode": "replicate"}, VOLUME[1:]),
    ("ConvTranspose1d", (4, 6, 4, 2, 1, 1, 2), {}, SIGNAL),
    ("ConvTranspose2d", (4, 6, 3, 2), {"dilation": 2, "bias": False}, IMAGE[1:]),
    ("ConvTranspose3d", (4, 2, 2, 2), {}, VOLUME),
    ("BatchNorm3d", (4,), {}, VOLUME),
    ("InstanceNorm1d", (4,), {}, SIGNAL[1:]),
    ("InstanceNorm3d", (4,), {"affine": True, "track_running_stats": True}, VOLUME),
    *((f"{kind}Pool1d", (3,), {}, SIGNAL) for kind in ("Max", "Avg", "AdaptiveAvg")),
    *((f"{kind}Pool3d", ((2, 3, 1),), {}, VOLUME) for kind in ("Max", "Avg", "AdaptiveAvg")),
    ("Linear", (8, 5), {}, IMAGE),
    ("Linear", (8, 5, False), {}, (8,)),
    ("BatchNorm1d", (4,), {}, (5, 4)),
    ("BatchNorm1d", (4, 1e-3, None), {}, (5, 4, 3)),
    ("BatchNorm2d", (4,), {"momentum": 0.3}, IMAGE),
    ("BatchNorm2d", (4,), {"affine": False, "track_running_stats": False}, IMAGE),
    ("InstanceNorm2d", (4,), {}, IMAGE[1:]),
    ("InstanceNorm2d", (4,), {"affine": True, "track_running_stats": True}, IMAGE),
    ("GroupNorm", (2, 4), {}, IMAGE),
    ("LayerNorm", (8,), {"bias": False}, IMAGE),
    ("LayerNorm", ([9, 8],), {}, IMAGE),
    ("RMSNorm", (8,), {}, IMAGE),
    ("MaxPool2d", (3, 2, 1), {"ceil_mode": True}, IMAGE),
    ("AvgPool2d", (2,), {}, IMAGE),
    *((name, (2,), {}, IMAGE[1:]) for name in ("MaxPool2d", "AvgPool2d", "AdaptiveAvgPool2d")),
    ("AdaptiveAvgPool2d", (1,), {}, IMAGE),
    ("AdaptiveAvgPool2d", ((4, None),), {}, IMAGE),
    ("Upsample", (), {"scale_factor": 2}, IMAGE),
    ("Upsample", ((5, 13),), {"mode": "bilinear", "align_corners": True}, IMAGE),
    ("Upsample", (), {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True}, IMAGE),
    ("LeakyReLU", (0.2,), {}, IMAGE),
    ("PReLU", (), {}, IMAGE),
    ("PReLU", (4, 0.1), {}, IMAGE),
    *((name, (0.0,), {}, IMAGE) for name in ("Dropout", "Dropout2d")),
    *((name, (), {}, IMAGE) for name in ("ReLU6", "Hardswish")),
    ("GELU", ("tanh",), {}, IMAGE),
    *((name, (), {}, IMAGE) for name in ("ReLU", "SiLU", "GELU", "Sigmoid", "Tanh", "Identity", "Flatten")),
]
each_layer = pytest.mark.parametrize(
    ("name", "arguments", "options", "shape"), LAYERS, ids=lambda case: str(case)[:20]
)


def small_network(package):
    return package.Sequential(
        package.Conv2d(4, 6, 3), package.Sequential(package.BatchNorm2d(6), package.ReLU())
    )
