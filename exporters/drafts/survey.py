"""Tries a drafter on the target's own text, beside the training-free ones."""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace

from edgekit.exporters.drafts.own_text import Sample, new_request
from edgekit.runtimes.backends.contract import Backend
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.drafts import DraftSpec
from edgekit.runtimes.decoding.engine import Engine
from edgekit.runtimes.decoding.planner import FixedPlanner
from edgekit.runtimes.decoding.sampling import Sampling
from edgekit.runtimes.drafters import DRAFTERS, make_drafter
from edgekit.runtimes.drafters.network import NetworkDrafter

_NODES = 8
_OPENING, _TOKENS = 32, 96
_FEWEST_TRIES = 20


def survey(
    spec: DraftSpec,
    bundle: Bundle,
    backend: Backend,
    samples: list[Sample],
    seconds: float,
    advance: Callable[[float], None],
) -> DraftSpec:
    """The spec with the gains and the acceptance at each depth that were measured, if there were enough tries."""
    planner, end = FixedPlanner(_NODES), time.monotonic() + seconds
    engine, drafter = Engine(bundle, backend, planner), make_drafter(spec.name, bundle, backend, planner)
    assert isinstance(drafter, NetworkDrafter)
    for sample in itertools.takewhile(lambda _: time.monotonic() < end, samples):
        start = time.monotonic()
        opening = sample.tokens[: len(sample.tokens) - len(sample.candidates) + _OPENING][:-1].tolist() or [0]
        drafters = [*(make(bundle) for make in DRAFTERS.values()), drafter]
        request = new_request(
            bundle, (opening, 2), min(len(opening) + _TOKENS, backend.options.context), Sampling(), drafters
        )
        while not request.finish_reason and time.monotonic() < end:
            engine.step([request])
        advance(time.monotonic() - start)
    account = drafter.account
    acceptance = [
        round(hits / tries, 3)
        for hits, tries in zip(account.hits, account.tries, strict=True)
        if tries >= _FEWEST_TRIES
    ]
    if not acceptance:
        return spec
    gains = [round(min(max(added / account.staked, 0), 2), 3) for added in account.added]
    return replace(spec, gains=gains, facts=spec.facts | {"acceptance": acceptance})
