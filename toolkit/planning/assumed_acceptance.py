"""The acceptance rates that a plan assumes for first choices, and the text that each was measured on."""

from typing import NamedTuple

from edgekit.exporters.drafts.acceptance_rate import TOGETHER, WITHOUT_IT
from edgekit.exporters.drafts.draft import Draft
from edgekit.exporters.drafts.trial_text import OWN_TEXT
from edgekit.planning.expected_tokens import scale_odds

TRAINING_FREE = 0.5
"""The training-free drafters' acceptance rate. It gives about the tokens a round that they reach on Spec-Bench."""
ASSUMED = {"eagle3": 0.65, "eagle": 0.6, "dflash": 0.6, "draft-model": 0.6, "swift": 0.6, "hydra": 0.5, "medusa": 0.45}
ASSUMED |= dict.fromkeys(("dspark", "dflash2"), ASSUMED["dflash"])
ASSUMED |= dict.fromkeys(("mtp", "assistant"), ASSUMED["eagle3"])
"""The acceptance rate of each method's first choice, for a drafter that has not been measured."""
_MISSED_AT_4096 = 0.11
"""The share of SmolLM2-360M's text that a draft vocabulary of 4096 tokens misses."""


class Acceptance(NamedTuple):
    rate: float
    text: str | None = None
    """What it was measured on, if it was."""
    without_it: float = 0.0
    """For a network's rate together with the training-free drafters, theirs alone."""

    def with_odds(self, factor: float) -> "Acceptance":
        return Acceptance(scale_odds(self.rate, factor), self.text, scale_odds(self.without_it, factor))


class AssumedAcceptance(NamedTuple):
    training_free: Acceptance = Acceptance(TRAINING_FREE)
    networks: float | None = None
    """The rate for every draft model and head, in place of its measured or usual one."""

    @classmethod
    def beside(cls, drafts: list[Draft]) -> "AssumedAcceptance":
        """With the training-free drafters' rate from these drafters' trial, so that both are for the same text."""
        found = next(filter(None, (_measured(draft, draft.spec.facts.get(WITHOUT_IT)) for draft in drafts)), None)
        return cls(found) if found else cls()

    def of(self, draft: Draft, vocabulary: int) -> Acceptance:
        """The rate after vocabulary trimming. A given or measured rate includes the head's own trimming."""
        spec, by_depth = draft.spec, draft.spec.facts.get("acceptance")
        first = by_depth[0] if isinstance(by_depth, list) and by_depth else None
        known = Acceptance(self.networks) if self.networks else _measured(draft, spec.facts.get(TOGETHER, first))
        whole = spec.facts["came_with"] if known or spec.method == "draft-model" else vocabulary
        rate, text, _ = known or Acceptance(ASSUMED[spec.method])
        without_it = _measured(draft, spec.facts.get(WITHOUT_IT)) if text else None
        return Acceptance(_bounded(rate * coverage(draft.head_size, whole)), text, without_it.rate if without_it else 0)


def _measured(draft: Draft, rate: object) -> Acceptance | None:
    """A bundle that names no text was tried on the model's own."""
    text = str(draft.spec.facts.get("measured_on", OWN_TEXT))
    return Acceptance(_bounded(rate), text) if type(rate) is float else None


def _bounded(rate: float) -> float:
    return min(max(rate, 0.01), 0.99)


def coverage(kept: int, whole: int) -> float:
    """The share of a text that the `kept` commonest tokens cover, in a vocabulary of `whole`."""
    missed, by_whole = (_MISSED_AT_4096 * (4096 / size) ** 0.8 for size in (kept, whole))
    return float(1 - max(0.0, missed - by_whole))
