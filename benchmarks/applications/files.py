"""The applications' models, which Optimum exports on first use."""

import subprocess
import sys
import tempfile
from pathlib import Path

from ..models.cache import FOLDER

_EXPORTS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    "whisper": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
}


def exported(name: str) -> Path:
    if not (folder := FOLDER / "applications" / name).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        source, task = _EXPORTS[name]
        with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
            command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "onnx", "-m", source]
            command += ["--library-name", "transformers", "--task", task, str(made := Path(scratch, name))]
            subprocess.run(command, check=True)
            made.rename(folder)
    return folder


def export_all() -> None:
    for name in _EXPORTS:
        exported(name)
