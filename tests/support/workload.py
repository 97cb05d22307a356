"""A little of every kernel family, large enough to use threads, for other processes to run."""

import hashlib

import numpy as np

import fastnorm as fn


def digest(seed=0):
    rng = np.random.default_rng(seed)
    x, weight = rng.standard_normal((2, 32, 48, 48), "f"), rng.standard_normal((32, 32, 3, 3), "f")
    results = [
        fn.layer_norm(x),
        fn.group_norm_backward(x[::-1], x, 4)[0],
        fn.conv2d(x, weight, algorithm="winograd"),
        fn.conv2d(x, weight, algorithm="direct"),
        fn.resize(x, scale=2),
        fn.max_pool2d(x, 2),
    ]
    return hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest()
