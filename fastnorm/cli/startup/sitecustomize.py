"""What each Python under ``fastnorm exec`` runs as it starts, since this folder leads its PYTHONPATH.

It may be any Python, even one without fastnorm, so this imports nothing new until onnxruntime is imported.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def _install() -> None:
    try:
        from fastnorm.onnx import install

        install(os.environ.get("FASTNORM_EXEC_PRECISION", "default"))
    except Exception as error:
        import warnings

        warnings.warn("fastnorm leaves " + sys.executable + " to ONNX Runtime: " + str(error), stacklevel=1)


class _Watcher:
    """A finder that has `_install` run right after onnxruntime's own code."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != "onnxruntime":
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.origin and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module: "ModuleType") -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve other modules too
                    _install()

            spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def _run_the_hidden_sitecustomize() -> None:
    """Leave sys.path and sys.modules as they would be without this file."""
    folder, this = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)  # the import that is under way expects to find one


sys.meta_path.insert(0, _Watcher())
_run_the_hidden_sitecustomize()
