"""What models and plans keep in memory, measured in a fresh process."""

import pytest
from processes import measures_memory, python

pytestmark = measures_memory

MEASURE = """
import gc
import numpy as np
import fastnorm as fn, fastnorm.onnx
from onnx_files import model_of

def mebibytes(field="VmRSS"):
    gc.collect()
    return int(open("/proc/self/status").read().split(field + ":")[1].split()[0]) / 1024

def load(*arguments, **weights):
    return fn.onnx.load(model_of(*arguments, **weights).SerializeToString(), memory_limit=64 << 20)

rng = np.random.default_rng(0)
warm = fn.compile(lambda x: fn.resize(fn.conv2d(x, np.ones((16, 16, 3, 3), "f")), scale=2).sum(1) @ x[0, 0].T)
warm(np.ones((1, 16, 8, 4), "f"))
"""


def growth(source, field="VmRSS"):
    lines = "\n".join(line.removeprefix(" " * 8) for line in source.splitlines())
    return float(python(f"{MEASURE}\nbefore = mebibytes()\n{lines}\nprint(mebibytes({field!r}) - before)"))


HUNGRY = {
    "doubling constants": """
        body = " ".join(f"c{n + 1} = Concat<axis=0>(c{n}, c{n})" for n in range(26)) + " y = Add(x, c26)"
        model, x = load("(float[1] x) => (float y)", body, c0=np.ones(4, "f")), np.ones(1, "f")
    """,
    "many folded constants": """
        body = " ".join(f"c{n + 1} = Concat<axis=0>(c{n}, c{n})" for n in range(20))
        body += " ".join(f" d{n + 1} = Add(d{n}, c20) x{n + 1} = Mul(x{n}, d{n + 1})" for n in range(40))
        model = load("(float[1] x0) => (float x40)", body, c0=np.ones(4, "f"), d0=np.ones(1, "f"))
        x = np.ones(1, "f")
    """,
    "a long resize": """
        body = 'y = Resize<mode="linear">(x, , , s)'
        model = load("(float[1, 1, 1, 2] x) => (float y)", body, s=[1, 1, 1, 15_000_000])
        x = np.ones((1, 1, 1, 2), "f")
    """,
    "packing a broadcast weight": """
        body = "w = Expand(one, s) y = MatMul(x, w)"
        model = load("(float[1, 9000] x) => (float y)", body, one=np.ones(1, "f"), s=[9000, 1500])
        x = np.ones((1, 9000), "f")
    """,
}


@pytest.mark.parametrize("name", HUNGRY)
def test_a_model_runs_or_is_refused_within_about_its_limit(name):
    attempt = """
        try:
            model(x)
        except MemoryError as error:
            assert "memory_limit" in str(error)
    """
    assert growth(HUNGRY[name] + attempt, "VmHWM") < 100


def test_little_stays_after_many_sizes():
    source = """
        w = rng.normal(size=(16, 16, 3, 3)).astype("f")
        f = fn.compile(lambda x: fn.resize(fn.group_norm(fn.conv2d(x, w, padding=1), 4), scale=2).mean(1))
        for size in rng.integers(8, 160, (750, 2)):
            f(np.ones((1, 16, *size), "f"))
        fn.release_memory()
    """
    assert growth(source) < 40


def test_plans_share_constants_that_look_alike():
    source = """
        a, b = np.zeros((2, 1024, 1024), "f")
        a[0, 1], b[0, 2] = 1, 1
        f = fn.compile(lambda x: x @ a @ b)
        for rows in range(1, 21):
            f(np.ones((rows, 1024), "f"))
        fn.release_memory()
    """
    # Each of the 4 MiB is held as it was given, copied and packed.
    assert growth(source) < 32
