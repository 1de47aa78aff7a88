"""The planner's trees beside every fixed size, on this device and under the predicted costs of others."""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

from edgekit.bench import first_of_each_category
from edgekit.cli.tables import print_table
from edgekit.exporters.quantization.precision import Precision
from edgekit.model import Model
from edgekit.planning.planned_model import PlannedModel
from edgekit.planning.workload import workload_of
from edgekit.profiles.catalogue import look_up
from edgekit.profiles.profile import Profile
from edgekit.prompt_files import read_questions
from edgekit.runtimes.decoding.planner import FixedPlanner, Planner
from edgekit.runtimes.drafters import DRAFTERS
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.sampling.params import GREEDY
from edgekit.runtimes.session import Session

HERE = "this device"
DEVICES = ("orin-nano-8gb", "agx-orin-64gb:30w", "rtx-4090")
SIZES = list(range(1, 33))
CACHED = 256


class Simulated(Planner):
    """Plans for other step times than the real ones, and adds them up."""

    def __init__(self, profile: Profile) -> None:
        super().__init__(profile)
        self.seconds, self._latest = 0.0, 0.0

    def observe(
        self, size: int, context: int, verify_seconds: float, other_seconds: float, experts_read: int = 0
    ) -> None:
        self._latest = self._profile.seconds[size - 1]
        self.seconds += self._latest
        super().observe(size, context, self._latest, 0.0)

    def observe_rate(self, tokens: int, seconds: float) -> None:
        super().observe_rate(tokens, self._latest)


class Counting(FixedPlanner):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.sizes: Counter[int] = Counter()
        """A tree stays smaller where the drafters have too little to offer."""

    def observe(
        self, size: int, context: int, verify_seconds: float, other_seconds: float, experts_read: int = 0
    ) -> None:
        self.sizes[size] += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="it writes the text, with the training-free drafters")
    parser.add_argument("prompts", type=Path, help="in Spec-Bench's format")
    parser.add_argument("costs", help="the checkpoint whose shapes the other devices run, in INT4")
    parser.add_argument("--per-category", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=96)
    arguments = parser.parse_args()

    session = Session(arguments.bundle)
    shapes = PlannedModel(arguments.costs).in_precision(Precision())
    work = workload_of(shapes.graphs[TARGET], shapes.weights)
    curves = {name: [look_up(name).step(work, size, CACHED).seconds for size in SIZES] for name in DEVICES}
    simulated = {
        name: Simulated(replace(session.profile, tree_sizes=SIZES, seconds=curve, seconds_at_context=curve))
        for name, curve in curves.items()
    }
    fixed = [Counting(size) for size in SIZES]
    seconds = dict.fromkeys([*fixed[:3], session.planner, *fixed[3:], *simulated.values()], 0.0)
    with Model(session) as model:
        for question in first_of_each_category(read_questions(arguments.prompts), arguments.per_category):
            model.generate(question.text, max_tokens=1, **GREEDY)  # the prompt stays in the cache
            for planner in seconds:  # each writes the same text, so times compare as speeds do
                session.engine._planner = planner
                session._drafters = {each: make(session.bundle) for each, make in DRAFTERS.items()}
                result = model.generate(question.text, max_tokens=arguments.max_tokens, **GREEDY)
                seconds[planner] += result.stats.decode_seconds

    sweeps = {HERE: ([seconds[each] for each in fixed], seconds[session.planner])}
    for name, curve in curves.items():
        sweep = [sum(curve[size - 1] * count for size, count in each.sizes.items()) for each in fixed]
        sweeps[name] = sweep, simulated[name].seconds
    rows = [
        [name, str(sweep.index(min(sweep)) + 1), f"{sweep[0] / min(sweep):.2f}", f"{min(sweep) / planned:.1%}"]
        for name, (sweep, planned) in sweeps.items()
    ]
    print_table(["", "best\nsize", "its\nspeed-up", "planner's speed\nagainst it"], rows)


if __name__ == "__main__":
    main()
