"""On a release of PyTorch that it cannot serve, the backend names those that it can."""

import importlib
import sys

import pytest
import torch
from torch.torch_version import TorchVersion
from torch_backend import assert_runs_whole, compiled

from fastnorm.torch import _backend

NAMED = r"serves PyTorch 2\.6 to 2\.14, and "


def import_anew(monkeypatch):
    for name in "fastnorm.torch", "fastnorm.torch._backend", "fastnorm.torch._compat":
        monkeypatch.delitem(sys.modules, name)
    importlib.import_module("fastnorm.torch")


def test_an_older_release_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.5.1+cpu"))
    with pytest.raises(ImportError, match=NAMED + r"2\.5\.1\+cpu is too old"):
        import_anew(monkeypatch)


def test_a_newer_release_that_lacks_a_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("3.0.0.dev1"))
    monkeypatch.delattr(torch._C, "_storage_address")
    with pytest.raises(ImportError, match=NAMED + r"3\.0\.0\.dev1 differs.*has no attribute"):
        import_anew(monkeypatch)


@pytest.mark.parametrize(("version", "message"), [("3.0.0", NAMED), (torch.__version__, "AttributeError")])
def test_a_release_is_tried_and_blamed_only_if_it_is_newer(version, message, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert_runs_whole(lambda x: x + 1, torch.ones(2))
    monkeypatch.setattr(_backend, "partitioned", lambda module, *_: module.renamed)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        compiled(lambda x: x + 2)(torch.ones(2))
