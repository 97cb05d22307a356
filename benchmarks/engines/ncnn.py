"""ncnn's convolution, in float32, from and to plain NCHW."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import ncnn
import numpy as np

from ..model import Job, Runner

VERSION = {"ncnn": ncnn.__version__}

# With a pool of its own a net copies each result out of it; with ours it does not.
_blobs, _scratch = ncnn.PoolAllocator(), ncnn.PoolAllocator()


def _network(job: Job) -> ncnn.Net:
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
    net = ncnn.Net()
    net.opt.num_threads = job.threads
    net.opt.use_vulkan_compute = False
    net.opt.blob_allocator, net.opt.workspace_allocator = _blobs, _scratch
    for name in dir(net.opt):
        if name.startswith(("use_fp16", "use_bf16")):
            setattr(net.opt, name, False)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights.bin")
        path.write_bytes(bytes(4) + weight.tobytes() + bias.tobytes())  # four zero bytes mean float32
        if net.load_param_mem(text + "\n") or net.load_model(str(path)):
            raise RuntimeError("ncnn did not load the model")
    return net


def conv2d(job: Job) -> Iterator[Runner]:
    net = _network(job)
    images = []  # ncnn has no batch axis
    for image in job.arrays["x"]:
        images.append(ncnn.Mat(*image.shape[::-1]))
        images[-1].numpy()[...] = image

    def convolve(image: ncnn.Mat) -> ncnn.Mat:
        extractor, result = net.create_extractor(), ncnn.Mat()
        extractor.input("x", image)
        extractor.extract("y", result)  # the form that returns a Mat clones it
        return result

    yield Runner(lambda: list(map(convolve, images)), lambda mats: np.stack([mat.numpy() for mat in mats]))


OPS = {"conv2d": conv2d}
