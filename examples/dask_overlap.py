"""Convolve and normalize an image in chunks, on a local Dask cluster: python examples/dask_overlap.py"""

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import fastnorm as fn

CHANNELS = 16


def apply_layers(chunk: np.ndarray, conv: fn.PreparedConv2d) -> np.ndarray:
    # Each pixel's statistics are its own, so chunks need no exchange beyond the convolution's border.
    return fn.layer_norm(conv(chunk), axis=1)


def main() -> float:
    rng = np.random.default_rng(0)
    image = rng.standard_normal((1, CHANNELS, 320, 256), np.float32)
    conv = fn.PreparedConv2d(rng.standard_normal((CHANNELS, CHANNELS, 3, 3), np.float32), padding="same")
    chunked = da.from_array(image, chunks=(1, CHANNELS, 128, 96))
    lazy = chunked.map_overlap(apply_layers, depth={2: 1, 3: 1}, boundary="none", meta=image[:0], conv=conv)
    # Dask sets OMP_NUM_THREADS=1 in its workers, and fastnorm follows that.
    with LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None) as cluster, Client(cluster):
        result = lazy.compute()
    difference = float(np.abs(result - apply_layers(image, conv)).max())
    print(f"{lazy.npartitions} chunks; largest difference from the whole image: {difference:.1e}")
    return difference


if __name__ == "__main__":
    main()
