"""The columns that suites choose from."""

from .model import Column

FASTNORM = Column("fastnorm", "fastnorm")
FASTNORM_CL = Column("fn cl", "fastnorm", channels_last=True)
FASTNORM_OUT = Column("fn out=", "fastnorm", "out")
OURS = (FASTNORM, FASTNORM_CL, FASTNORM_OUT)
GEMMS = tuple(Column(f"fn {gemm}", "fastnorm", env=(("FASTNORM_GEMM", gemm),)) for gemm in ("blas", "native"))
FAST = Column("fn fast", "fastnorm", "fast", tolerance=5e-3)
FAST_CHANNELS = 128  # that column runs the convolutions with at least this many input channels

IN_PLACE = Column("fastnorm", "fastnorm", "in place")
IN_PLACE_CL = Column("fn cl", "fastnorm", "in place", channels_last=True)
IN_TURN = Column("in turn", "fastnorm")
ALONE = (Column("matmul", "fastnorm", "matmul"), Column("norm", "fastnorm", "norm"))
ONNX = Column("fn ONNX", "fastnorm", "onnx")
LAYERS = Column("fn layers", "fastnorm", "layers")
TENSOR = Column("fn Tensor", "fastnorm", "tensor")
COMPILED = Column("fn.compile", "fastnorm", "compiled")
WRITTEN_OUT = Column("uncompiled", "fastnorm", "uncompiled")
LAYER_NORM = Column("layer_norm", "fastnorm", "layer_norm")

TORCH = Column("PyTorch", "pytorch")
PYTORCH = (TORCH, Column("PyTorch cl", "pytorch", channels_last=True))
ONNXRUNTIME = Column("ORT", "onnxruntime")
OPENVINO = Column("OpenVINO", "openvino")
FRAMEWORKS = (*PYTORCH, ONNXRUNTIME, OPENVINO)
OPENCV = Column("OpenCV", "opencv", tolerance=0.05)
PILLOW = Column("Pillow", "pillow")
NCNN = Column("ncnn", "ncnn")

NUMPY = Column("NumPy", "numpy")
COPY = Column("copy", "copy")
PEAK = Column("peak FMA", "sgemm")

LEGEND = {
    FASTNORM_CL.title: "fastnorm (fn) on channels-last (cl) memory",
    FASTNORM_OUT.title: "fastnorm writing into a given array",
    FAST.title: f'``precision="fast"``, which is no peer, from {FAST_CHANNELS} input channels up',
    GEMMS[0].title: "FASTNORM_GEMM=blas",
    GEMMS[1].title: "FASTNORM_GEMM=native",
    ONNX.title: "fastnorm on the ONNX file that ONNX Runtime and OpenVINO run",
    LAYERS.title: "fastnorm's layers on a Tensor, not compiled",
    TENSOR.title: "the same call on a Tensor",
    LAYER_NORM.title: "fastnorm's layer norm of the same array",
    ONNXRUNTIME.title: "ONNX Runtime",
    OPENCV.title: "``INTER_AREA``, its only antialiased filter, whatever the case's mode",
    NUMPY.title: "plain NumPy, which is no peer",
    COPY.title: "a threaded copy that moves as many bytes",
    PEAK.title: "a direct convolution's arithmetic at the rate of a large sgemm (Winograd does less)",
}
