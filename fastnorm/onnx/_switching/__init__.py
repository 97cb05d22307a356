"""Makes ONNX Runtime's own classes run on fastnorm.

The classes are changed in place. So it does not matter under which name a library has imported them, or
whether it has subclassed them, and an object that fastnorm cannot serve is simply one of ONNX Runtime's.
"""

from fastnorm.arrays.arguments import choice
from fastnorm.onnx._switching import bindings, options, seeds, sessions
from fastnorm.runtime.precision import PRECISIONS


def install(precision: str = "default") -> None:
    """From now on, the sessions that ``onnxruntime`` makes in this process run on fastnorm.

    A session that fastnorm cannot serve runs in ONNX Runtime, with a warning that says why; see
    :doc:`applications`. Sessions that exist already stay as they are.

    Parameters
    ----------
    precision : {"high", "default", "fast", "int8"}
        That of the sessions made from now on; see :doc:`precision`. A later call may change it.

    Raises
    ------
    ModuleNotFoundError
        If ONNX Runtime is not installed.

    Examples
    --------
    >>> import fastnorm.onnx
    >>> fastnorm.onnx.install()  # doctest: +SKIP
    """
    choice("install", "precision", precision, PRECISIONS)
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        if error.name != "onnxruntime":
            raise
        raise ModuleNotFoundError(
            "install() switches ONNX Runtime's sessions, but ONNX Runtime is not installed: pip install "
            "onnxruntime. fastnorm.onnx.InferenceSession works without it.",
            name="onnxruntime",
        ) from None
    classes = onnxruntime.capi.onnxruntime_inference_collection
    options.switch(onnxruntime.SessionOptions)
    seeds.switch(onnxruntime)
    sessions.switch(classes.InferenceSession, precision)
    bindings.switch(classes.IOBinding, classes.InferenceSession)
