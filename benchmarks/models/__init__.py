"""Real models, each fetched once. Run ``python -m benchmarks.models --help`` from the checkout."""

from .cache import feeds_of, path_of
from .catalog import MODELS

__all__ = ["MODELS", "feeds_of", "path_of"]
