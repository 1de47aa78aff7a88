"""Export a language model and decode it speculatively, without changing its text."""

from edgekit.api import export, load, train
from edgekit.errors import (
    BackendError,
    BundleError,
    CheckpointError,
    EdgekitError,
    InputError,
    NumericalError,
    ResourceError,
)
from edgekit.model import Model, Stream
from edgekit.runtimes.decoding.result import Result, Stats

__all__ = [
    "BackendError",
    "BundleError",
    "CheckpointError",
    "EdgekitError",
    "InputError",
    "Model",
    "NumericalError",
    "ResourceError",
    "Result",
    "Stats",
    "Stream",
    "export",
    "load",
    "train",
]
