"""What fastnorm runs on. A process whose memory is measured imports this, and not the suites with SciPy."""

import numpy as np
from threadpoolctl import threadpool_info

import fastnorm as fn

_info = fn.runtime_info()
VERSION = {"fastnorm": f"{fn.__version__} ({_info['isa']}, GEMM {_info['gemm']})", "NumPy": np.__version__}
if _blas := {
    f"{library['version']} ({library['architecture']})"
    for library in threadpool_info()
    if library["internal_api"] == "openblas"
}:
    VERSION["OpenBLAS"] = " and ".join(sorted(_blas))  # NumPy and SciPy each bring one
