"""The held-out acceptance that `train` records, which stands in for a trial on the user's text."""

from dataclasses import replace

from edgekit.exporters.drafts.draft import Draft
from edgekit.exporters.sources.config import Config
from edgekit.runtimes.bundle.drafts import DraftSpec

HELD_OUT = "held_out_acceptance"
HELD_OUT_TEXT = "the text that its training held out"
_GAINS = (1.0, 0.85, 0.6, 0.3)
"""At each node price, over the square of the acceptance rate: a weak head mostly repeats the other drafters."""


def with_held_out(draft: Draft, config: Config) -> Draft:
    """The drafter, starting from the acceptance in its config, if that has a usable one."""
    rates = config.section("edgekit").get(HELD_OUT)
    if not (isinstance(rates, list) and rates and all(type(rate) is float and 0 <= rate <= 1 for rate in rates)):
        return draft
    spec = draft.with_facts(**{HELD_OUT: [round(rate, 3) for rate in rates]}).spec
    return replace(draft, spec=from_held_out(replace(spec, gains=[0.0] * len(_GAINS))))


def from_held_out(spec: DraftSpec) -> DraftSpec:
    """Puts any held-out acceptance in place of a trial's on the model's own text, which may be far from its work."""
    if not (rates := spec.facts.get(HELD_OUT)):
        return spec
    gains = [max(tried, round(gain * rates[0] ** 2, 3)) for tried, gain in zip(spec.gains, _GAINS, strict=True)]
    return replace(spec, gains=gains, facts=spec.facts | {"acceptance": rates, "measured_on": HELD_OUT_TEXT})
