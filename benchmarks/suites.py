"""The list of cases, by suite."""

from collections.abc import Sequence
from dataclasses import replace

from . import columns as c
from .cases import conv, in_turn, norm, photo, pool, resize
from .model import Case, Column, Ratio, Suite
from .networks import gpt_step, network, training_step
from .programs import elementwise, tiny_steps

CONV_PEERS = (*c.FRAMEWORKS, c.NCNN)
VS_FRAMEWORKS = Ratio("vs best of PyTorch, ORT, OpenVINO", c.FASTNORM, c.FRAMEWORKS)
OUT_VS_COPY = Ratio("out= vs copy", c.FASTNORM_OUT, (c.COPY,), contest=False)
FAST_VS_DEFAULT = Ratio("fast vs default", c.FAST, (c.FASTNORM,), contest=False)


def contest(
    name: str,
    title: str,
    cases: Sequence[Case],
    peers: tuple[Column, ...] = c.FRAMEWORKS,
    *,
    ours: Sequence[Column] = c.OURS,
    shown: Sequence[Column] = (c.NUMPY, c.COPY),
    ratios: Sequence[Ratio] = (),
    note: str = "",
) -> Suite:
    """A suite whose figure is the fastest peer's time over fastnorm's."""
    figure = Ratio("vs PyTorch" if peers == c.PYTORCH else "vs fastest peer", c.FASTNORM, peers)
    return Suite(name, title, cases, (*ours, *peers, *shown), (figure, *ratios), note)


SUITES = [
    contest(
        "conv3x3",
        "3x3 convolution",
        [
            conv(64, 64, (56, 56)),
            conv(128, 128, (28, 28)),
            conv(256, 256, (14, 14)),
            conv(512, 512, (7, 7)),
            conv(96, 32, (336, 512)),
            conv(192, 64, (168, 256)),
            conv(384, 128, (84, 128)),
            conv(16, 16, (336, 512)),
        ],
        CONV_PEERS,
        ours=(*c.OURS, *c.GEMMS, c.FAST),
        shown=(c.NUMPY, c.PEAK),
        ratios=[VS_FRAMEWORKS, FAST_VS_DEFAULT],
    ),
    contest(
        "conv_other",
        "Other convolutions",
        [
            conv(3, 64, (224, 224), kernel=7, stride=2),
            conv(3, 16, (320, 320)),
            conv(64, 128, (56, 56), stride=2),
            conv(256, 64, (56, 56), kernel=1),
            conv(128, 128, (56, 56), groups=128),
            conv(256, 256, (42, 32), dilation=4),
        ],
        CONV_PEERS,
        shown=(c.NUMPY, c.PEAK),
    ),
    contest(
        "resize",
        "Bilinear resize",
        [
            resize((1, 64, 168, 128), (336, 256), align_corners=True),
            resize((1, 256, 32, 32), (64, 64), align_corners=True),
            resize((1, 3, 720, 1280), (512, 512)),
            resize((1, 32, 50, 70), (133, 171)),
        ],
    ),
    contest(
        "photos",
        "Photographs",
        [
            photo((3000, 4000, 3), (224, 224)),
            photo((3000, 4000, 3), (768, 1024), "lanczos"),
            photo((2160, 3840, 3), (1080, 1920)),
            photo((1080, 1920, 3), (720, 1280), "bicubic"),
            photo((1200, 1600, 3), (336, 448), "bicubic"),
            photo((1080, 1920, 4), (360, 640)),
            photo((2048, 2048), (600, 600)),
            photo((1000, 1000, 3), (384, 384), dtype="float32"),
            photo((2160, 3840, 3), (1080, 1920), "bicubic"),
            photo((2048, 2048), (1024, 1024), dtype="float32"),
        ],
        (c.OPENCV, c.TORCH, c.PILLOW),
        ours=(c.FASTNORM,),
        shown=(),
        note="All are antialiased, and uint8 unless named. Each engine starts from its own kind of image.",
    ),
    Suite(
        "channel_norm",
        "Channel norm + ReLU, in place",
        [
            norm("channel_norm", shape, activation="relu")
            for shape in [(1, 64, 336, 256), (1, 16, 336, 256), (1, 256, 42, 32)]
        ],
        (c.IN_PLACE, c.IN_PLACE_CL, c.NUMPY, c.COPY),
        [Ratio("vs copy", c.IN_PLACE, (c.COPY,))],
    ),
    contest(
        "norm_forward",
        "Norms, forward",
        [
            *(norm("layer_norm", shape) for shape in [(1, 768), (512, 768), (4096, 4096), (65536, 64)]),
            *(norm("rms_norm", shape) for shape in [(1, 4096), (512, 768), (4096, 4096), (65536, 64)]),
            norm("group_norm", (2, 320, 64, 64), num_groups=32),
            norm("group_norm", (1, 128, 512, 512), num_groups=32),
            norm("batch_norm", (1, 64, 336, 256), activation="relu"),
            norm("batch_norm_train", (32, 64, 56, 56)),
        ],
        ratios=[OUT_VS_COPY],
    ),
    contest(
        "norm_backward",
        "Norms, backward",
        [
            *(norm("layer_norm_backward", shape) for shape in [(512, 768), (4096, 4096), (65536, 64)]),
            *(norm("rms_norm_backward", shape) for shape in [(512, 768), (4096, 4096)]),
            norm("group_norm_backward", (2, 320, 64, 64), num_groups=32),
            norm("instance_norm_backward", (4, 64, 128, 128)),
            norm("batch_norm_backward", (32, 64, 56, 56)),
        ],
        c.PYTORCH,
        ours=(c.FASTNORM, c.FASTNORM_CL),
        shown=(c.COPY,),
        note="PyTorch is given the statistics that its forward pass saved; "
        "fastnorm computes them again, except in batch norm.",
    ),
    contest(
        "norm_dtypes",
        "Norms in float16, bfloat16 and float64",
        [
            case
            for dtype in ("float16", "bfloat16", "float64")
            for case in (
                norm("layer_norm", (512, 768), dtype),
                norm("rms_norm", (2048, 4096), dtype),
                norm("group_norm", (2, 320, 64, 64), dtype, num_groups=32),
                norm("batch_norm_train", (32, 64, 56, 56), dtype),
            )
        ],
        c.PYTORCH,
        shown=(c.COPY,),
    ),
    contest(
        "pooling",
        "Pooling",
        [
            pool("max_pool2d", (1, 64, 112, 112), 3, 2, 1),
            pool("max_pool2d", (1, 32, 336, 256), 2, 2),
            pool("avg_pool2d", (1, 128, 56, 56), 2, 2),
            pool("avg_pool2d", (1, 256, 35, 35), 3, 1, 1),
        ],
    ),
    contest(
        "unlisted",
        "Odd sizes, odd channel counts and small batches",
        [
            conv(24, 40, (75, 101)),
            conv(100, 50, (37, 53)),
            conv(72, 72, (19, 19), batch=3),
            conv(35, 70, (61, 47), stride=2),
            conv(20, 36, (45, 45), kernel=5, batch=2),
            conv(150, 90, (33, 33), kernel=1),
            norm("layer_norm", (197, 1000)),
            norm("rms_norm", (7, 2500)),
            norm("group_norm", (3, 60, 45, 37), num_groups=6),
            norm("instance_norm", (2, 35, 99, 101)),
            norm("batch_norm_train", (5, 50, 27, 31)),
            resize((2, 19, 65, 97), (130, 194)),
            resize((1, 5, 301, 403), (177, 211)),
        ],
        CONV_PEERS,
        shown=(c.COPY, c.PEAK),
    ),
    Suite(
        "networks",
        "Networks",
        [network(name) for name in ("U-Net", "ResNet-18", "MiniLM")],
        (c.COMPILED, c.ONNX, c.LAYERS, *CONV_PEERS),
        [
            Ratio("compiled vs fastest peer", c.COMPILED, CONV_PEERS),
            Ratio("ONNX vs fastest peer", c.ONNX, CONV_PEERS),
            Ratio("compiled vs ncnn", c.COMPILED, (c.NCNN,)),
            Ratio("layers vs PyTorch", c.LAYERS, c.PYTORCH),
        ],
        note="The U-Net's weights are seeded; the others are the published ones. PyTorch is eager. Results "
        "are checked against PyTorch in float64, and MiniLM's against ONNX's reference evaluator. ncnn runs "
        "the two convolutional networks, converted from PyTorch by pnnx.",
    ),
    Suite(
        "volumes",
        "A 3-D U-Net",
        [network("3-D U-Net")],
        (c.COMPILED, c.ONNX, c.LAYERS, *c.FRAMEWORKS),
        [
            Ratio("compiled vs fastest peer", c.COMPILED, c.FRAMEWORKS),
            Ratio("ONNX vs fastest peer", c.ONNX, c.FRAMEWORKS),
        ],
        note="Five levels of 16 to 256 channels, with seeded weights: ``examples/unet3d.py``.",
    ),
    contest(
        "training",
        "A training step",
        [
            training_step("digits", (32, 1, 8, 8)),
            training_step("3 stages of 64 to 256 channels", (32, 3, 32, 32)),
            training_step("3-D U-Net", (1, 1, 64, 96, 96)),
            gpt_step(8),
        ],
        c.PYTORCH,
        ours=(c.FASTNORM, c.FASTNORM_CL),
        shown=(),
        note="Forward, cross entropy, backward and a step of gradient descent. "
        "The GPT has 4 blocks of width 192, clips its gradients and steps by AdamW.",
    ),
    Suite(
        "tensor",
        "Small calls on a Tensor",
        [norm("layer_norm", (1, 768)), norm("group_norm", (1, 8, 4, 4), num_groups=2), conv(8, 8, (4, 4))],
        (c.FASTNORM, c.TENSOR, c.TORCH),
        [Ratio("Tensor vs array", c.TENSOR, (c.FASTNORM,), contest=False)],
    ),
    Suite(
        "compile",
        "Layer norm written out in NumPy",
        [norm("layer_norm", (512, 768))],
        (c.COMPILED, c.WRITTEN_OUT, c.FASTNORM),
        [Ratio("vs uncompiled", c.COMPILED, (c.WRITTEN_OUT,), contest=False)],
    ),
    Suite(
        "steps",
        "A step of a plan on tiny arrays",
        [tiny_steps(100, 2)],
        (c.COMPILED, c.WRITTEN_OUT),
        [Ratio("over NumPy's matmul", c.COMPILED, (c.WRITTEN_OUT,), contest=False, cost=True)],
        note="Each time is that of one step, a product whose operands are not constants.",
    ),
    Suite(
        "elementwise",
        "A chain of elementwise operators",
        [elementwise((8, 64, 128, 128))],
        (c.COMPILED, c.WRITTEN_OUT, c.LAYER_NORM),
        [Ratio("vs a layer norm", c.COMPILED, (c.LAYER_NORM,), contest=False)],
        note="The chain is ``where(x > 0, x, g * x) * clip(x + 3, 0, 6) / 6 - abs(x)``, with a "
        "``g`` for each channel.",
    ),
    Suite(
        "in_turn",
        "NumPy matmul and a norm in turn",
        [in_turn(512, 768), in_turn(128, 1024)],
        (c.IN_TURN, *c.ALONE),
        [Ratio("vs the two alone", c.IN_TURN, c.ALONE, combine=sum)],
        note="Under 1, the idle threads of one library are slowing the other down.",
    ),
]

AVX2_ENV = {
    "FASTNORM_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def held_to_avx2(suite: Suite) -> Suite:
    """The suite cut down to the two engines that `AVX2_ENV` holds."""
    return replace(
        suite,
        name=f"{suite.name}_avx2",
        title=f"{suite.title}, held to AVX2",
        columns=[column for column in suite.columns if column.engine in ("fastnorm", "pytorch")],
        ratios=[Ratio("vs PyTorch", c.FASTNORM, c.PYTORCH), FAST_VS_DEFAULT],
    )
