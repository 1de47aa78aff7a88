"""Drafters that a test controls, and a planner that always takes what they offer."""

import random

from edgekit.runtimes.decoding.sampling import Sampler
from edgekit.runtimes.drafters.contract import Drafter, Evidence


class ScriptedDrafter(Drafter):
    """Knows the plain output. It follows it for `depth` tokens, wrong with `error_rate`, among `decoys` others."""

    name = "scripted"

    def __init__(self, answer, depth, error_rate=0.0, decoys=0, seed=0):
        self.answer, self.depth, self.error_rate, self.decoys = answer, depth, error_rate, decoys
        self.random = random.Random(seed)
        self.done = 0

    def begin(self, sequence, prompt):
        self.done = 0

    def expand(self, sequence, frontier):
        return [self.propose(node) if node.depth < self.depth else [] for node in frontier]

    def observe(self, sequence, outcome):
        self.done += len(outcome.committed)

    def propose(self, node):
        tokens = self.answer[self.done + node.depth :][:1] if self.random.random() >= self.error_rate else []
        if not self.decoys:
            return [(token, Evidence(99.0)) for token in tokens]
        # Decoys repeat tokens of the answer, so that penalties would notice them, or are not tokens at all.
        tokens += [self.random.choice([*self.answer[:20], -1, 10**9]) for _ in range(self.decoys)]
        return [(token, Evidence(self.random.uniform(0.5, 9))) for token in tokens]


class FreeTrees:
    def __init__(self, size):
        self.size = size

    def costs(self, context):
        return [1.0] * self.size

    def observe(self, *timing):
        pass


def use_drafter(model, drafter=None, tree_size=16):
    """From now on `drafter` serves every request but the plain ones. Without one, the real drafters stay."""
    model._session.engine._planner = FreeTrees(tree_size)
    if drafter:
        model._session.drafters = lambda draft, remember: [] if draft == "none" else [drafter]


def record_choices(monkeypatch):
    """The list that will hold the logits behind each committed token, as bytes."""
    rows, choose = [], Sampler.choose

    def recording(self, scores, row):
        rows.append(scores.logits[row].tobytes())
        return choose(self, scores, row)

    monkeypatch.setattr(Sampler, "choose", recording)
    return rows
