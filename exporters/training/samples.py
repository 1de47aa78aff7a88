"""Training data: the target's own texts and hidden states, in a folder of atomically written files."""

import hashlib
import itertools
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from edgekit.errors import InputError, ResourceError
from edgekit.exporters.synthetic_text import Sample, TextGenerator
from edgekit.exporters.time_budget import Tally, timed_steps
from edgekit.exporters.writers.staged_folder import save_arrays
from edgekit.profiles.cache import fingerprint
from edgekit.profiles.files import content_hash
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.graph import Graph
from edgekit.runtimes.option_checks import format_size
from edgekit.runtimes.text.conversations import Conversation

TEXTS_AT_ONCE = 32
_SPARE_BYTES = 2 << 30
_SHORTEST = 8
LEAST_STEPS = 48
"""The fewest decoding steps. They give several texts even where each long prompt takes a dozen."""


def text_origin(bundle: Bundle, prompts: list[Conversation], images: Sequence[Path] = ()) -> dict[str, str]:
    """Hashes of everything that the generated text depends on."""
    asked = [[each.prompt, each.tools] if each.tools else each.prompt for each in prompts]
    seen = [[bundle.image_tokens, *map(content_hash, images)]] if images else []
    return {"bundle": bundle.identity, "prompts": fingerprint([*asked, *seen]), "chat template": bundle.text_identity}


class SampleFolder:
    def __init__(self, folder: Path, origin: dict[str, str], target: Graph) -> None:
        """Samples are written and read with the hidden states that `target` outputs. Files may hold more."""
        self.folder, self.target, self._origin = folder, target, origin
        self._outputs = [output.name for output in target.outputs]

    def paths(self) -> list[Path]:
        return sorted(self.folder.glob("*.safetensors"))

    def seconds_spent(self) -> float:
        """The time spent generating the samples that are there. Raises if they have another origin."""
        seconds = 0.0
        for path in self.paths():
            with _open(path) as file:
                # A sample that records only its bundle counts as generated without prompts.
                facts = self._origin | {"bundle": "", "prompts": fingerprint([])} | (file.metadata() or {})
                if facts["bundle"] != self._origin["bundle"] or not set(self._outputs) <= set(file.keys()):
                    raise InputError(f"{path} was written by another model, or lacks the layers that this head reads.")
                if key := next((key for key, value in self._origin.items() if facts[key] != value), None):
                    raise InputError(
                        f"{path} was written by a run that differs from this one in its {key}. "
                        "Repeat that, or name another folder with --samples."
                    )
                seconds += float(facts["seconds"])
        return seconds

    def fill(self, generator: TextGenerator, seconds: float, sharers: int, advance: Callable[[float], None]) -> None:
        """Generates and saves samples for `seconds`. `sharers` processes are doing so at the same time."""
        self.folder.mkdir(parents=True, exist_ok=True)
        unrecorded = Tally(advance)  # since the last sample
        steps = (generator.step for _ in timed_steps(seconds, LEAST_STEPS, unrecorded))
        for step in itertools.chain(steps, [generator.unfinished]):
            for sample in step():
                if len(sample.candidates) >= _SHORTEST:
                    self._save(sample, unrecorded.seconds / sharers)
                    unrecorded.seconds = 0.0

    def read(self, path: Path) -> Sample:
        with _open(path) as file:
            tokens, candidates, probs = map(file.get_tensor, ("tokens", "candidates", "chances"))
            parts = [file.get_tensor(name) for name in self._outputs]
        return Sample(tokens, candidates, probs, np.hstack(parts) if parts else np.empty((len(tokens) - 1, 0)))

    def _save(self, sample: Sample, seconds: float) -> None:
        if (free := shutil.disk_usage(self.folder).free) < _SPARE_BYTES:
            raise ResourceError(
                f"{self.folder} has only {format_size(free)} left. Free some space, or go on with what is there by "
                "running again with `--data-minutes 0`."
            )
        arrays = {"tokens": sample.tokens, "candidates": sample.candidates, "chances": sample.probs}
        arrays |= zip(self._outputs, np.hsplit(sample.features, len(self._outputs)), strict=True)
        # Named by its text, so that a repeat is not both trained on and held out.
        name = hashlib.sha256(sample.tokens.tobytes()).hexdigest()[:16]
        save_arrays(self.folder / f"{name}.safetensors", arrays, self._origin | {"seconds": str(seconds)})


def _open(path: Path) -> Any:
    path.open("rb").close()  # safetensors calls any file that it cannot open missing
    try:
        return safe_open(path, "numpy")
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, or is no sample ({error}). Move it away, and run again.") from error
