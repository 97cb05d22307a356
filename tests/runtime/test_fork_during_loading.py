"""A child forked while another thread makes its first call does not wait for that thread."""

import pytest
from processes import python
from systems import needs_fork

X = "np.ones((1, 16, 12, 12), 'f')"
ERF = "model_of('(float[] x) => (float[] y)', 'y = Erf(c)', c=np.float32(1)).SerializeToString()"
FIRST_CALLS = {
    "norm": (f"fn.layer_norm({X})", "fastnorm._variants._kernels"),
    "winograd": (
        f"fn.conv2d({X}, np.full((16, 16, 3, 3), 0.1), algorithm='winograd')",
        "fastnorm._variants._wino",
    ),
    "sgemm": (f"fn.conv2d({X}, np.full((16, 16, 3, 3), 0.1), algorithm='winograd')", "scipy.linalg"),
    "onnx": ("fn.onnx.load", "fastnorm.onnx.reader.files"),
    "erf": (f"fn.onnx.load(__import__('onnx_files').{ERF})({X})", "scipy.special"),
}


@needs_fork
@pytest.mark.parametrize(("call", "module"), FIRST_CALLS.values(), ids=FIRST_CALLS)
def test_a_fork_in_the_middle_of_an_import(call, module):
    source = f"""
        import os, sys, threading, time, numpy as np, fastnorm as fn
        importing = threading.Event()

        class Slow:
            def find_spec(self, name, *_):
                if name.startswith({module!r}) and not importing.is_set():
                    sys.meta_path.remove(self)
                    spec = __import__("importlib.util").util.find_spec(name)
                    create = spec.loader.create_module
                    def slowly(spec):
                        importing.set()
                        time.sleep(0.2)
                        __import__("logging").getLogger(name)  # as many modules do
                        return create(spec)
                    spec.loader.create_module = slowly
                    return spec

        sys.meta_path.insert(0, Slow())
        thread = threading.Thread(target=lambda: {call})
        thread.start()
        assert importing.wait(50)
        if (child := os.fork()) == 0:
            {call}
            os._exit(0)
        thread.join()
        print(os.waitpid(child, 0)[1])
    """
    assert python(source, FASTNORM_GEMM="blas") == "0"
