import pytest

from fastnorm.onnx.execution import stages as _stages


@pytest.fixture
def prepared(monkeypatch):
    """The stages that have been prepared."""
    stages, prepare = [], _stages.Stage.__init__

    def counted(self, *arguments):
        prepare(self, *arguments)
        stages.append(self)

    monkeypatch.setattr(_stages.Stage, "__init__", counted)
    return stages
