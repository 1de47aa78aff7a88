"""Fits the training-free drafters' STARTING_ODDS by maximum likelihood, and prints them.

Each bundle answers the prompts with trees of 16 and fresh drafters that do not adapt. The trees depend on the odds, so
paste the result in and run it again. Use tuning.jsonl, and never the prompts that the drafters are judged on.
"""

import argparse
from pathlib import Path
from typing import TypeAlias
from unittest.mock import patch

from edgekit.model import Model
from edgekit.prompt_files import read_questions
from edgekit.runtimes.decoding import engine
from edgekit.runtimes.decoding.planner import FixedPlanner
from edgekit.runtimes.drafters import suffix, token_recycling
from edgekit.runtimes.drafters.contract import AcceptanceOdds, Round
from edgekit.runtimes.sampling.params import GREEDY
from edgekit.runtimes.session import Session

STARTING_ODDS = suffix.STARTING_ODDS | token_recycling.STARTING_ODDS
_ITERATIONS = 60
_PRIOR_HITS = 2.0
"""The present odds count for this many accepted tokens."""

Kind: TypeAlias = tuple[str, int]
Choice: TypeAlias = list[tuple[Kind, float, bool]]
"""One node's proposals: each one's kind, its odds, and whether it was the model's token."""


def kinds_of(matching: suffix.SuffixDrafter, recycling: token_recycling.RecyclingDrafter) -> dict[AcceptanceOdds, Kind]:
    kinds = {odds: ("match", suffix.LENGTHS.index(key[0])) for key, odds in matching.match_odds.items()}
    kinds |= {odds: ("copy", index) for index, odds in enumerate(matching.copy_odds)}
    kinds |= {odds: ("after an edit", index) for index, odds in enumerate(matching.edit_odds)}
    for source, variants in recycling.odds.items():
        kinds |= {odds: (source, index) for index, levels in enumerate(variants) for odds in levels}
    return kinds


def record_choices(folder: Path, prompts: list[str], threads: int | None) -> list[Choice]:
    session, choices = Session(folder, threads=threads), list[Choice]()
    session.use_planner(FixedPlanner(16))
    for prompt in prompts:
        drafters = suffix.SuffixDrafter(session.bundle), token_recycling.RecyclingDrafter(session.bundle)
        rounds: list[Round] = []
        with patch.object(engine, "calibrate", rounds.append), patch.object(session, "drafters", return_value=drafters):
            Model(session).generate(prompt, max_tokens=128, remember=False, **GREEDY)
        kinds = kinds_of(*drafters)
        for outcome in rounds:
            for node, chosen in zip(outcome.path, outcome.committed, strict=True):
                known = [(token, odds) for token, odds in node.proposals or () if odds in kinds]
                choices.append([(kinds[odds], odds.odds, token == chosen) for token, odds in known])
    return choices


def fit_factors(choices: list[Choice]) -> dict[Kind, float]:
    """What to multiply each kind's odds by. Each iteration raises the likelihood, as in Hunter's MM algorithm."""
    factors = {(source, index): 1.0 for source, odds in STARTING_ODDS.items() for index in range(len(odds))}
    for _ in range(_ITERATIONS):
        credit, exposure = dict.fromkeys(factors, _PRIOR_HITS), dict.fromkeys(factors, _PRIOR_HITS)
        for choice in choices:
            total = 1 + sum(factors[kind] * odds for kind, odds, _ in choice)
            winning = sum(factors[kind] * odds for kind, odds, is_hit in choice if is_hit)
            for kind, odds, is_hit in choice:
                exposure[kind] += odds / total
                credit[kind] += factors[kind] * odds / winning if is_hit else 0
        factors = {kind: credit[kind] / exposure[kind] for kind in factors}
    return factors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("bundles", type=Path, nargs="+")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    prompts = [question.text for question in read_questions(arguments.prompts)]
    choices = [each for folder in arguments.bundles for each in record_choices(folder, prompts, arguments.threads)]
    factors = fit_factors(choices)
    for source, odds in STARTING_ODDS.items():
        print(f'"{source}": {tuple(float(f"{each * factors[source, index]:.2g}") for index, each in enumerate(odds))},')


if __name__ == "__main__":
    main()
