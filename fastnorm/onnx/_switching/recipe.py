"""What a session was made from, so that ONNX Runtime can still take it over at a later run."""

from __future__ import annotations

import os
from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING

from fastnorm.onnx._session import ProviderOptions, Providers
from fastnorm.onnx._switching.options import snapshot
from fastnorm.onnx.reader.probes import unswitched_session

if TYPE_CHECKING:
    import onnxruntime

# Programs load small models from temporary files, so the bytes of those are kept.
_LARGEST_KEPT = 4 << 20


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


class Recipe:
    def __init__(
        self,
        source: str | os.PathLike[str] | bytes,
        options: onnxruntime.SessionOptions | None,
        providers: Providers,
        provider_options: ProviderOptions,
        keywords: Mapping[str, object],
    ) -> None:
        self._options, self._keywords = snapshot(options), keywords
        self.providers, self.provider_options = copy(providers), copy(provider_options)
        self._path = None if isinstance(source, bytes) else Path(source).absolute()
        self._bytes = source if isinstance(source, bytes) else None
        self._stamp = self._path and _stamp(self._path)
        if self._path and self._stamp and self._stamp[0] <= _LARGEST_KEPT and self._path.is_file():
            self._bytes = self._path.read_bytes()

    def session(self) -> onnxruntime.InferenceSession | None:
        """Return ONNX Runtime's session, or None if the model's file has since been changed or removed."""
        source = str(self._path) if self._path and _stamp(self._path) == self._stamp else self._bytes
        if source is None:
            return None
        return unswitched_session(
            source, self._options, self.providers, self.provider_options, **self._keywords
        )
