"""Compares drafters and bundles on Spec-Bench: tokens a round at a fixed tree size, or speed against plain decoding.

Each setting is BUNDLE:DRAFT, such as smol:suffix,recycling. The bundles must hold the same target.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

from edgekit.bench import first_of_each_category
from edgekit.cli.tables import print_table
from edgekit.model import Model
from edgekit.prompt_files import read_questions
from edgekit.runtimes.decoding.planner import FixedPlanner
from edgekit.runtimes.decoding.result import Stats
from edgekit.runtimes.sampling.params import GREEDY
from edgekit.runtimes.session import Session

_DEPTH = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("settings", nargs="+")
    parser.add_argument("--nodes", type=int, help="fill trees to this size and ask every drafter, whatever it costs")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--per-category", type=int, default=6)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    settings = [tuple(setting.rsplit(":", 1)) for setting in arguments.settings]
    sessions = {folder: _open(folder, arguments.nodes, arguments.threads) for folder in dict(settings)}
    questions = first_of_each_category(read_questions(arguments.prompts), arguments.per_category)
    plain, runs = (settings[0][0], "none"), 1 if arguments.nodes else arguments.runs
    timed = settings if arguments.nodes else [plain, *settings]

    stats: dict[tuple[str, ...], list[list[Stats]]] = defaultdict(lambda: [[] for _ in range(runs)])
    for run in range(runs):
        for index, question in enumerate(questions):
            texts, first = set(), (run + index) % len(timed)  # they take turns at going first
            for folder, draft in timed[first:] + timed[:first]:
                result = Model(sessions[folder]).generate(
                    question.text, max_tokens=128, draft=draft, remember=False, **GREEDY
                )
                stats[folder, draft][run].append(result.stats)
                texts.add(tuple(result.token_ids))
            if len(texts) > 1:
                raise SystemExit(f"The texts differ for {question.text[:60]!r}.")

    rows = []
    for folder, draft in timed:
        answers = [each for run in stats[folder, draft] for each in run]
        per_round = 1 + sum(each.accepted_tokens for each in answers) / sum(each.rounds for each in answers)
        rows.append([f"{Path(folder).name}:{draft}", f"{per_round:.3f}"])
        if arguments.nodes:
            rows[-1] += [f"{per_round / (1 + _DEPTH * _drafted_share(sessions[folder], draft)):.3f}"]
        else:
            ratios = [_speed(own) / _speed(base) for own, base in zip(stats[folder, draft], stats[plain], strict=True)]
            rows[-1] += [
                f"{_speed(answers):.1f}",
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
            ]
    headings = ["memory-bound speed-up"] if arguments.nodes else ["tokens/s", "speed-up"]
    print_table(["", "tokens a round", *headings], rows)


def _open(folder: str, nodes: int | None, threads: int | None) -> Session:
    session = Session(Path(folder), threads=threads)
    if nodes:
        session.use_planner(FixedPlanner(nodes))
    return session


def _speed(answers: list[Stats]) -> float:
    return sum(each.rounds + each.accepted_tokens for each in answers) / sum(each.decode_seconds for each in answers)


def _drafted_share(session: Session, draft: str) -> float:
    """The bytes that one level of drafting reads, against the target's."""
    bundle = session.bundle
    specs = [spec for name, spec in bundle.drafts.items() if draft == "auto" or name in draft.split(",")]
    return sum(bundle.step_bytes(spec.levels[0]) for spec in specs) / bundle.step_bytes()


if __name__ == "__main__":
    main()
