"""Settings that a head's config leaves open, and on which its producers disagree. An export tries each both ways."""

import itertools
import logging
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from edgekit.exporters.drafts.draft import Draft
from edgekit.exporters.drafts.eagle import FEEDS_NORM_BACK, is_specforge
from edgekit.exporters.drafts.mtp import READS_NORMED
from edgekit.exporters.drafts.readers import DraftSource
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.sources.config import Config
from edgekit.runtimes.bundle.drafts import DraftSpec

_USUAL_THETA = 10_000
_LEAST_GAIN = 1.03
"""How much better than the usual reading the other must be, since a short trial is noisy."""

log = logging.getLogger("edgekit")


class Ambiguity(NamedTuple):
    usual: str
    other: str
    settings: dict[str, Any]
    """What to add to the config for the other reading."""


def best_reading(draft: Draft, source: DraftSource, target: Target, measure: Callable[[Draft], DraftSpec]) -> Draft:
    """`draft`, which is the usual reading of `source`, or another reading that measures better."""
    best = None
    for usual, other, settings in _ambiguities(source.method, source.config, target):
        changed = source.with_settings(settings)
        rival = changed.read(draft.spec.name, target, None)
        best, tried = best or measure(draft), measure(rival)
        before, after = _accepted_tokens(best, tried)
        if wins := after > _LEAST_GAIN * before:
            source, best, draft = changed, tried, rival
        log.info(
            "The config of %s leaves a setting open. A chain gains %.2f tokens with %s, and %.2f with %s. %s",
            *(draft.spec.name, before, usual, after, other, f"The {'second' if wins else 'first'} is kept."),
        )
    return draft


def _ambiguities(method: str, config: Config, target: Target) -> list[Ambiguity]:
    # vLLM gives an MTP layer the state after the final norm. speculators trains on the last layer's output.
    if method == "mtp" and "speculators_model_type" in config.values and READS_NORMED not in config.values:
        return [Ambiguity("the model's state after its final norm", "the state before it", {READS_NORMED: False})]
    if method not in ("eagle", "eagle3", "dflash", "dflash2", "dspark") or "speculators_model_type" in config.values:
        return []
    found, theta = [], target.model.facts["rope"]["rope_theta"]
    sections = config.values, config.section("rope_parameters"), config.section("rope_scaling")
    if theta != _USUAL_THETA and not any(section.get("rope_theta") for section in sections):
        found.append(Ambiguity("a RoPE base of 10,000", f"the model's RoPE base, {theta:,.0f}", {"rope_theta": theta}))
    if method == "eagle3" and is_specforge(config) and config.flag("norm_output", False):
        found.append(Ambiguity("states fed back after the norm", "states fed back before it", {FEEDS_NORM_BACK: False}))
    return found


def _accepted_tokens(usual: DraftSpec, other: DraftSpec) -> list[float]:
    """The expected length of each one's accepted chain, over the depths that were measured for both."""
    rates = [spec.facts.get("acceptance", []) for spec in (usual, other)]
    return [sum(itertools.accumulate(each[: min(map(len, rates))], operator.mul)) for each in rates]
