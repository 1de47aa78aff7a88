"""Export a language model and decode it speculatively on a Jetson, a consumer GPU or a CPU."""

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
from edgekit.model import Model
from edgekit.runtimes.decoding.result import Result, Stats
from edgekit.runtimes.options import GenerationOptions
from edgekit.runtimes.text.answer_parser import Part
from edgekit.runtimes.text.tools import ToolCall
from edgekit.streams import AsyncStream, Stream

__all__ = [
    "AsyncStream",
    "BackendError",
    "BundleError",
    "CheckpointError",
    "EdgekitError",
    "GenerationOptions",
    "InputError",
    "Model",
    "NumericalError",
    "Part",
    "ResourceError",
    "Result",
    "Stats",
    "Stream",
    "ToolCall",
    "export",
    "load",
    "train",
]
