"""The calls. Each is a pair of expressions, ours and the peer's, in the names of its operands."""

from typing import NamedTuple

SIZES = "tiny", "odd", "large"
DTYPES = "float32", "float64", "float16", "bfloat16"
Shape = tuple[int, ...]
# The shape of each operand, by name. worker.py says which names get other values than unit-normal floats.
Operands = dict[str, Shape]


class Call(NamedTuple):
    ours: str
    peers: str  # with F for torch.nn.functional, and once(f) for what is not timed
    operands: list[Operands]  # for each size
    on_tensors: bool = False
    dtypes: tuple[str, ...] = DTYPES


def _rows(*shapes: Shape) -> list[Operands]:
    return [{"x": shape, "y": shape, "w": shape[-1:], "b": shape[-1:]} for shape in shapes]


def _channels(*shapes: Shape) -> list[Operands]:
    vectors = "w", "b", "mean", "var"
    return [{"x": shape, "y": shape} | dict.fromkeys(vectors, shape[1:2]) for shape in shapes]


def _filters(shapes: list[Shape], outputs: list[int], size: int, transposed: bool) -> list[Operands]:
    found = []
    for shape, count in zip(shapes, outputs):
        channels = (shape[1], count) if transposed else (count, shape[1])
        found.append({"x": shape, "w": channels + (size,) * (len(shape) - 2), "b": (count,)})
    return found


ROWS = _rows((2, 16), (37, 771), (2048, 1024))
IMAGES = _channels((1, 4, 4, 4), (3, 18, 37, 41), (8, 64, 56, 56))
PROBABILITIES = [{"p": operands["x"], "share": operands["x"], "x": operands["x"]} for operands in ROWS]
POOLED = {
    1: [(1, 4, 16), (3, 19, 771), (8, 128, 2048)],
    2: [operands["x"] for operands in IMAGES],
    3: [(1, 2, 4, 4, 4), (2, 7, 13, 17, 19), (1, 32, 32, 48, 48)],
}
CONVOLVED = {
    1: [(1, 4, 16), (3, 19, 333), (4, 128, 1024)],
    2: [(1, 4, 4, 4), (2, 19, 23, 29), (2, 64, 56, 56)],
    3: [(1, 2, 4, 4, 4), (1, 7, 9, 11, 13), (1, 32, 16, 24, 24)],
}
LINEAR = [
    {"x": (rows, depth), "w": (outputs, depth), "b": (outputs,)}
    for rows, depth, outputs in ((2, 16, 8), (37, 301, 171), (256, 1024, 1024))
]
PRODUCTS = [
    {"x": (rows, depth), "y": (depth, columns)}
    for rows, depth, columns in ((2, 16, 8), (37, 301, 171), (32, 1024, 1024))
]
HEADS = [dict.fromkeys("qkv", shape) for shape in ((1, 2, 4, 8), (2, 3, 77, 40), (1, 8, 512, 64))]
LOGITS = [{"x": operands["x"], "labels": operands["x"][:1]} for operands in ROWS]
PHOTOGRAPHS = [{"photo": shape} for shape in ((16, 16, 3), (333, 501, 3), (1080, 1920, 3))]
PHOTO_TYPES = "uint8", "float32"
# Not an exact fraction, as most resizes are not.
SHRUNK = "(photo.shape[0] * 3 // 8, photo.shape[1] * 3 // 8)"


def _photo(ours: str, flag: str, source: str = "photo") -> Call:
    size = SHRUNK.replace("photo", source)
    peers = f"cv2.resize({source}, {size}[::-1], interpolation=cv2.{flag})"
    return Call(f"fn.resize_image({source}, {size}{ours})", peers, PHOTOGRAPHS, dtypes=PHOTO_TYPES)


def _tensor(ours: str, peers: str = "", operands: list[Operands] = ROWS) -> Call:
    return Call(ours, peers or ours, operands, on_tensors=True)


CALLS = {
    "layer_norm": Call("fn.layer_norm(x, w, b)", "F.layer_norm(x, w.shape, w, b)", ROWS),
    "rms_norm": Call("fn.rms_norm(x, w)", "F.rms_norm(x, w.shape, w, 1e-5)", ROWS),
    "add_layer_norm": Call("fn.add_layer_norm(x, y, w, b)", "F.layer_norm(x + y, w.shape, w, b)", ROWS),
    "add_rms_norm": Call("fn.add_rms_norm(x, y, w)", "F.rms_norm(x + y, w.shape, w, 1e-5)", ROWS),
    "group_norm": Call("fn.group_norm(x, 2, w, b)", "F.group_norm(x, 2, w, b)", IMAGES),
    "instance_norm": Call("fn.instance_norm(x, w, b)", "F.instance_norm(x, weight=w, bias=b)", IMAGES),
    "batch_norm": Call("fn.batch_norm(x, mean, var, w, b)", "F.batch_norm(x, mean, var, w, b)", IMAGES),
    "batch_norm_train": Call(
        "fn.batch_norm_train(x, w, b)", "F.batch_norm(x, None, None, w, b, True)", IMAGES
    ),
    "channel_norm": Call(
        "fn.channel_norm(x, mean, var, w, b)",
        "F.batch_norm(x, mean, once(var.square), w, b, eps=1e-12)",
        IMAGES,
    ),
    "update_running_stats": Call(
        "fn.update_running_stats(mean, var, w, b)", "mean.lerp(w, 0.1), var.lerp(b, 0.1)", IMAGES
    ),
    # PyTorch's backward kernels are called as autograd calls them, without its cost. RMS norm has none.
    "layer_norm_backward": Call(
        "fn.layer_norm_backward(y, x, w)",
        "aten.native_layer_norm_backward(y, x, w.shape, "
        "*once(lambda: torch.native_layer_norm(x, w.shape, w, b, 1e-5)[1:]), w, b, EVERY)",
        ROWS,
    ),
    "rms_norm_backward": Call(
        "fn.rms_norm_backward(y, x, w)",
        "torch.autograd.grad(once(lambda: F.rms_norm(x.requires_grad_(), w.shape, w.requires_grad_(), "
        "1e-5)), (x, w), y, retain_graph=True)",
        ROWS,
    ),
    "group_norm_backward": Call(
        "fn.group_norm_backward(y, x, 2, w)",
        "aten.native_group_norm_backward(y, x, *once(lambda: (*torch.native_group_norm(x, w, b, "
        "*(sizes := (*x.shape[:2], x[0, 0].numel(), 2)), 1e-5)[1:], w, *sizes)), EVERY)",
        IMAGES,
    ),
    "instance_norm_backward": Call(
        "fn.instance_norm_backward(y, x, w)",
        "aten.native_group_norm_backward(y, x, *once(lambda: (*torch.native_group_norm(x, w, b, "
        "*(sizes := (*x.shape[:2], x[0, 0].numel(), len(w))), 1e-5)[1:], w, *sizes)), EVERY)",
        IMAGES,
    ),
    "batch_norm_backward": Call(
        "fn.batch_norm_backward(y, x, mean, var, w, training=False)",
        "aten.native_batch_norm_backward(y, x, w, mean, var, None, None, False, 1e-5, EVERY)",
        IMAGES,
    ),
    **{
        f"conv{rank}d": Call(
            f"fn.conv{rank}d(x, w, b, padding=1)",
            f"F.conv{rank}d(x, w, b, padding=1)",
            _filters(shapes, [4, 21, shapes[2][1]], 3, False),
        )
        for rank, shapes in CONVOLVED.items()
    },
    **{
        f"conv_transpose{rank}d": Call(
            f"fn.conv_transpose{rank}d(x, w, b, stride=2, padding={int(rank < 3)})",
            f"F.conv_transpose{rank}d(x, w, b, stride=2, padding={int(rank < 3)})",
            _filters(shapes, [4, 11, shapes[2][1] // 2], 4 if rank < 3 else 2, True),
        )
        for rank, shapes in CONVOLVED.items()
    },
    **{
        f"{kind}_pool{rank}d": Call(
            f"fn.{kind}_pool{rank}d(x, 3, stride=2, padding=1)",
            f"F.{kind}_pool{rank}d(x, 3, 2, 1)",
            [{"x": shape} for shape in shapes],
        )
        for kind in ("max", "avg")
        for rank, shapes in POOLED.items()
    },
    **{
        f"resize, {mode}": Call(
            f"fn.resize(x, scale=1.5, mode={mode!r})",
            f"F.interpolate(x, scale_factor=1.5, mode={mode!r})",
            IMAGES,
        )
        for mode in ("bilinear", "nearest", "bicubic")
    },
    "resize_image": _photo("", "INTER_AREA"),
    "resize_image, no antialiasing": _photo(", antialias=False", "INTER_LINEAR"),
    "resize_image, quarter-turned": _photo("", "INTER_AREA", "np.rot90(photo)"),
    "linear": Call("fn.linear(x, w, b)", "F.linear(x, w, b)", LINEAR),
    "softmax": Call("fn.softmax(x)", "F.softmax(x, -1)", ROWS),
    "log_softmax": Call("fn.log_softmax(x)", "F.log_softmax(x, -1)", ROWS),
    "attention": Call("fn.attention(q, k, v)", "F.scaled_dot_product_attention(q, k, v)", HEADS),
    "cross_entropy": Call("fn.cross_entropy(x, labels)", "F.cross_entropy(x, labels)", LOGITS),
    "mse_loss": Call("fn.mse_loss(x, y)", "F.mse_loss(x, y)", ROWS),
    "binary_cross_entropy": Call(
        "fn.binary_cross_entropy(p, share)", "F.binary_cross_entropy(p, share)", PROBABILITIES
    ),
    "binary_cross_entropy_with_logits": Call(
        "fn.binary_cross_entropy_with_logits(x, share)",
        "F.binary_cross_entropy_with_logits(x, share)",
        PROBABILITIES,
    ),
    "Tensor x * y + b": _tensor("x * y + b"),
    "Tensor sum": _tensor("p.sum()", operands=PROBABILITIES),
    "Tensor mean of rows": _tensor("p.mean(-1)", operands=PROBABILITIES),
    "Tensor var of rows": _tensor("x.var(-1, ddof=1)", "x.var(-1)"),
    "Tensor max of columns": _tensor("x.max(0)", "x.amax(0)"),
    "Tensor exp": _tensor("x.exp()"),
    "Tensor tanh": _tensor("x.tanh()"),
    "Tensor relu": _tensor("x.relu()"),
    "Tensor gelu": _tensor("x.gelu()", "F.gelu(x)"),
    "Tensor concatenate": _tensor("np.concatenate([x, y], 1)", "torch.cat([x, y], 1)"),
    "Tensor @": _tensor("x @ y", operands=PRODUCTS),
}
