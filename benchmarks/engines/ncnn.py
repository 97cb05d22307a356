"""ncnn's convolution and convolutional networks, in float32, from and to plain NCHW."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import ncnn
import numpy as np

from .. import networks
from ..model import Job, Runner

VERSION = {"ncnn": ncnn.__version__}

# With a pool of its own a net copies each result out of it; with ours it does not.
_blobs, _scratch = ncnn.PoolAllocator(), ncnn.PoolAllocator()


def _load(text: str, weights: Path, threads: int) -> ncnn.Net:
    net = ncnn.Net()
    net.opt.num_threads = threads
    net.opt.use_vulkan_compute = False
    net.opt.use_packing_layout = True
    net.opt.blob_allocator, net.opt.workspace_allocator = _blobs, _scratch
    for name in dir(net.opt):
        if name.startswith(("use_fp16", "use_bf16")):
            setattr(net.opt, name, False)
    if net.load_param_mem(text + "\n") or net.load_model(str(weights)):
        raise RuntimeError("ncnn did not load the model")
    return net


def _convolution(job: Job) -> ncnn.Net:
    weight, bias, options = job.arrays["weight"], job.arrays["bias"], job.options
    # ncnn numbers a layer's settings; 5 says that there is a bias.
    settings = {0: len(weight), 1: weight.shape[-1], 2: options["dilation"], 3: options["stride"]}
    settings |= {4: options["padding"], 5: 1, 6: weight.size, 7: options["groups"]}
    layer = "Convolution" if options["groups"] == 1 else "ConvolutionDepthWise"
    # It chooses a Winograd tile by the shapes, if the model states them (as width, height, channels).
    source, result = (f"3,{w},{h},{c}" for _, c, h, w in (job.arrays["x"].shape, job.expected[0].shape))
    text = (
        f"7767517\n2 2\nInput input 0 1 x -23330=4,{source}\n{layer} conv 1 1 x y -23330=4,{result} "
        + " ".join(f"{key}={value}" for key, value in settings.items())
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights.bin")
        path.write_bytes(bytes(4) + weight.tobytes() + bias.tobytes())  # four zero bytes mean float32
        return _load(text, path, job.threads)


def _images(batch: np.ndarray) -> list[ncnn.Mat]:
    images = []  # ncnn has no batch axis
    for image in batch:
        images.append(ncnn.Mat(*image.shape[::-1]))
        images[-1].numpy()[...] = image
    return images


def _extract(net: ncnn.Net, source: str, image: ncnn.Mat, blob: str) -> ncnn.Mat:
    extractor, result = net.create_extractor(), ncnn.Mat()
    extractor.input(source, image)
    if extractor.extract(blob, result):  # the form that returns a Mat clones it
        raise RuntimeError(f"ncnn did not compute {blob}")
    return result


def _runner(net: ncnn.Net, source: str, images: list[ncnn.Mat], blob: str) -> Runner:
    return Runner(
        lambda: [_extract(net, source, image, blob) for image in images],
        lambda mats: np.stack([mat.numpy() for mat in mats]),
    )


def _with_shapes(text: str, net: ncnn.Net, image: ncnn.Mat) -> str:
    """The model with the shapes of each layer's results, which pnnx does not state."""
    lines = text.splitlines()
    for i, line in enumerate(lines[2:], 2):
        _, _, inputs, outputs, *rest = line.split()
        mats = [_extract(net, "in0", image, blob) for blob in rest[int(inputs) :][: int(outputs)]]
        lines[i] += f" -23330={4 * len(mats)}" + "".join(f",{m.dims},{m.w},{m.h},{m.c}" for m in mats)
    return "\n".join(lines)


def conv2d(job: Job) -> Iterator[Runner]:
    yield _runner(_convolution(job), "x", _images(job.arrays["x"]), "y")


def network(job: Job) -> Iterator[Runner]:
    if job.options["name"] == "MiniLM":
        return
    layers, weights = networks.ncnn_files(job.options["name"])
    text, images = layers.read_text(), _images(job.arrays["x"])
    plain = _load(text, weights, job.threads)
    hinted = _load(_with_shapes(text, plain, images[0]), weights, job.threads)
    for net in (hinted, plain):  # the tiles that it chooses by shape need not be the faster
        yield _runner(net, "in0", images, "out0")


OPS = {"conv2d": conv2d, "network": network}
