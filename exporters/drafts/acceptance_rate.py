"""Measures a drafter's acceptance rate on the target's text, and what it adds to the training-free drafters."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from edgekit.exporters.drafts.trial_text import ANSWER_TOKENS, OWN_TEXT, Trial
from edgekit.exporters.synthetic_text import new_request
from edgekit.exporters.time_budget import timed_steps
from edgekit.runtimes.backends.contract import Backend
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.drafts import DraftSpec
from edgekit.runtimes.decoding.engine import Engine
from edgekit.runtimes.decoding.planner import FixedPlanner
from edgekit.runtimes.decoding.request import Request
from edgekit.runtimes.drafters import DRAFTERS, make_drafter
from edgekit.runtimes.drafters.contract import Drafter, Node, Proposal, Round
from edgekit.runtimes.drafters.network import NetworkDrafter
from edgekit.runtimes.sampling.params import SamplingParams

LEAST_ROUNDS = 32
WITHOUT_IT, TOGETHER = "training_free_acceptance", "joint_acceptance"
"""Facts from a trial on the user's text: the training-free drafters' rate, and theirs together with the drafter."""
_NODES = 8
_FEWEST_TRIES = 20


class _Tally(Drafter):
    """Proposes nothing, and counts how often the joint first choice of the drafters before it is right."""

    def __init__(self) -> None:
        self._choices: dict[Node, int | None] = {}
        self._hits = self._tries = 0

    def begin(self, *prompt: Any) -> None:
        pass

    def expand(self, sequence: Sequence, frontier: list[Node]) -> list[list[Proposal]]:
        for node in frontier:
            odds: dict[int, float] = defaultdict(float)
            for token, estimate in node.proposals or ():
                odds[token] += estimate.odds
            self._choices[node] = max(odds, key=odds.__getitem__, default=None)
        return [[] for _ in frontier]

    def observe(self, sequence: Sequence, outcome: Round) -> None:
        for node, chosen in zip(outcome.path, outcome.committed, strict=True):
            if node in self._choices:
                self._tries += 1
                self._hits += self._choices[node] == chosen
        self._choices.clear()

    @property
    def rate(self) -> float:
        return round(self._hits / self._tries, 3)


def measure_acceptance(
    spec: DraftSpec, bundle: Bundle, backend: Backend, trial: Trial, seconds: float, advance: Callable[[float], None]
) -> DraftSpec:
    """The spec with the gains and the acceptance at each depth that were measured, if there were enough tries.

    On the user's text, the training-free drafters learn from one prompt for the next, as they will in a program.
    """
    planner, is_own = FixedPlanner(_NODES), trial.text_name == OWN_TEXT
    engine, drafter = Engine(bundle, backend, planner), make_drafter(spec.name, bundle, backend, planner)
    assert isinstance(drafter, NetworkDrafter)
    without_it, together = _Tally(), _Tally()

    def rounds() -> Iterator[Request]:
        free: list[Drafter] = []
        for opening in trial.openings:
            if is_own or not free:
                free = [make(bundle) for make in DRAFTERS.values()]
            drafters, context = [*free, without_it, drafter, together], len(opening[0]) + ANSWER_TOKENS
            request = new_request(bundle, opening, min(context, trial.context), SamplingParams(), drafters)
            request.uses_cache = True  # so that a long system message is read once
            while not request.stats.generated_tokens:
                engine.step([request])
            while not request.finish_reason:
                yield request

    for _, request in zip(timed_steps(seconds, LEAST_ROUNDS, advance), rounds(), strict=False):
        engine.step([request])
    acceptance = [round(drafter.hits[depth] / n, 3) for depth, n in drafter.tries.items() if n >= _FEWEST_TRIES]
    if not acceptance:
        return spec
    gains = [round(min(max(added / drafter.gain.expected_misses, 0), 2), 3) for added in drafter.gain.added]
    facts = {key: value for key, value in spec.facts.items() if key not in (WITHOUT_IT, TOGETHER)}
    facts |= {"acceptance": acceptance, "measured_on": trial.text_name}
    if not is_own:
        facts |= {WITHOUT_IT: without_it.rate, TOGETHER: together.rate}
    return replace(spec, gains=gains, facts=facts)
