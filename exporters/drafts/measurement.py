"""Measures drafters on the model's text. This affects only speed, so it is skipped if the model cannot run here."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from edgekit.errors import BackendError, ResourceError
from edgekit.exporters.drafts.acceptance_rate import measure_acceptance
from edgekit.exporters.drafts.held_out import HELD_OUT, HELD_OUT_TEXT, from_held_out
from edgekit.exporters.drafts.trial_text import OWN_TEXT, Trial, TrialText
from edgekit.exporters.export_backend import open_for_export
from edgekit.exporters.progress import Progress
from edgekit.exporters.synthetic_text import Sample, TextGenerator
from edgekit.exporters.time_budget import timed_steps
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.drafts import DraftSpec

LEAST_STEPS = 16
_TEXTS_AT_ONCE = 16
_MOST_SAMPLES = 400
_SUSPECT_ACCEPTANCE = 0.05

log = logging.getLogger("edgekit")


@contextmanager
def best_effort(loss: str) -> Iterator[None]:
    try:
        yield
    except (BackendError, ResourceError) as error:
        log.warning("%s %s", loss, error)


def generate_samples(
    bundle: Bundle, text: TrialText, scratch: Path, seconds: float, progress: Progress
) -> list[Sample]:
    samples: list[Sample] = []
    with (
        best_effort("The drafters will not be measured."),
        open_for_export(bundle, scratch, text.context) as backend,
        progress("Letting the model write", seconds) as advance,
    ):
        generator = TextGenerator(bundle, backend, text.prompts, 0, _TEXTS_AT_ONCE)
        for _ in timed_steps(seconds, LEAST_STEPS, advance):
            samples += [replace(sample, features=sample.features[:, :0].copy()) for sample in generator.step()]
            if len(samples) >= _MOST_SAMPLES:
                break
        samples += generator.unfinished()
    return samples


def measure_drafters(
    bundle: Bundle, names: list[str], trial: Trial, seconds: float, progress: Progress
) -> dict[str, DraftSpec]:
    """The specs of all the bundle's drafters, the named ones with their measured acceptance rates."""
    specs = dict(bundle.drafts)
    with (
        best_effort("The drafters will not be tried."),
        open_for_export(bundle, bundle.folder, trial.context) as backend,
    ):
        for name in names:
            with progress(f"Trying {name}", seconds) as advance:
                specs[name] = measure_acceptance(specs[name], bundle, backend, trial, seconds, advance)
    return specs


def judged(spec: DraftSpec, trial: Trial) -> DraftSpec:
    """Reports a drafter's trial, and returns the spec to store."""
    if spec.facts.get("measured_on") != trial.text_name:
        log.info("There was too little time or text to try %s. Raise --warm-seconds, or add --prompts.", spec.name)
        return spec
    _report_acceptance(spec)
    if trial.text_name != OWN_TEXT or HELD_OUT not in spec.facts:
        return spec
    message = "%s starts from its %.0f%% on %s. --prompts tries it on yours."
    log.info(message, spec.name, 100 * spec.facts[HELD_OUT][0], HELD_OUT_TEXT)
    return from_held_out(spec)


def _report_acceptance(spec: DraftSpec) -> None:
    shares = ", ".join(f"{share:.0%}" for share in spec.facts["acceptance"])
    log.info("%s guesses right, by depth, on %s: %s.", spec.name, spec.facts["measured_on"], shares)
    if spec.facts["acceptance"][0] < _SUSPECT_ACCEPTANCE:
        read_as = "".join(f", {key} {spec.facts[key]}" for key in ("reads_layers", "rope_theta") if key in spec.facts)
        log.warning(
            "%s is nearly always wrong. Is it for this model? It was read as %s%s.", spec.name, spec.method, read_as
        )
