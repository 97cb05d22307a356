import pytest


@pytest.fixture
def install(monkeypatch):
    """fastnorm.onnx.install, whose changes to ONNX Runtime's classes end with the test."""
    import onnxruntime

    import fastnorm.onnx

    monkeypatch.setattr(onnxruntime, "set_seed", onnxruntime.set_seed)
    monkeypatch.setattr("fastnorm.onnx._switching.seeds._is_seeded", False)
    kinds = onnxruntime.InferenceSession, onnxruntime.IOBinding, onnxruntime.SessionOptions
    before = {kind: dict(vars(kind)) for kind in kinds}
    yield fastnorm.onnx.install
    for kind, attributes in before.items():
        for name, value in list(vars(kind).items()):
            if name not in attributes:
                delattr(kind, name)
            elif value is not attributes[name]:
                setattr(kind, name, attributes[name])
