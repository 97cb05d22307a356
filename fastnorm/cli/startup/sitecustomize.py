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

        message = "fastnorm leaves " + sys.executable + " to ONNX Runtime: " + str(error)
        if isinstance(error, ModuleNotFoundError):
            message += "; install fastnorm with its onnx extra for that Python"
        try:
            warnings.warn(message, stacklevel=1)
        except UserWarning:
            # This repeats the rule of `warn_of_fallback`, which cannot be imported here.
            for action, words, *_ in warnings.filters:
                if action == "error" and words and words.match(message):
                    raise
            print(message, file=sys.stderr)


class _Watcher:
    """A finder that has `_install` run right after onnxruntime's own code."""

    is_asking = False  # another finder of this kind would ask this one in turn

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != "onnxruntime" or self.is_asking:
            return None
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        self.is_asking = True
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self.is_asking = False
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
