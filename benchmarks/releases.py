"""Times two versions of edgekit on the cpu backend, in turns: steps, trees, and answers to each file of prompts.

A version is a folder for PYTHONPATH, such as a checkout's build/layout, and then a bundle that it has exported.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import edgekit
from edgekit.runtimes.backends.contract import Segment

CACHED = 512
_TREES = (1, 4, 8, 16)
_TURNS = 40


def time_tree(backend: Any, sequence: Any, size: int) -> float:
    """As the profiler's function does, which is not in the same place in every release."""
    rows = list(range(size))
    segment = Segment(sequence, [row * 997 + 13 for row in rows], [(row - 1) // 2 for row in rows], rows)
    start = time.perf_counter()
    backend.run("target", [segment])
    sequence.keep([])
    return time.perf_counter() - start


def serve(bundle: str) -> None:
    """Answers each line with an amount of work and its seconds. The older version is asked no bandwidth."""
    with edgekit.load(bundle, backend="cpu") as model:
        session = model._session
        sequence = session.backend.new_sequence("target")
        sequence.fill(CACHED)
        for job in map(json.loads, sys.stdin):
            if job == "bandwidth":
                read = session.bundle.step_bytes() + session.bundle.target.cache_bytes(CACHED)
                result = read, read / session.backend.measure_bandwidth()
            elif isinstance(job, int):
                result = job, min(time_tree(session.backend, sequence, job) for _ in range(2))
            else:
                stats = model.generate(**job, temperature=0, repetition_penalty=1, remember=False).stats
                result = stats.generated_tokens - 1, stats.decode_seconds
            print(json.dumps(result), flush=True)


@contextmanager
def version(path: str, bundle: str) -> Iterator[Any]:
    """Gives a function that runs one job there."""
    command, pipe = [sys.executable, __file__, "serve", bundle], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | {"PYTHONPATH": path}) as worker:

        def run(job: object) -> Any:
            assert worker.stdin and worker.stdout
            print(json.dumps(job), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        run(1)
        yield run


def in_turns(versions: list[Any], jobs: list[Any], first: int = 0) -> list[list[list[float]]]:
    """For each version, the result of each job."""
    results: list[list[list[float]]] = [[], []]
    for turn, job in enumerate(jobs, first):
        for side in (turn % 2, 1 - turn % 2):
            results[side].append(versions[side](job))
    return results


def report_steps(versions: list[Any]) -> None:
    for size in _TREES:
        old, new = ([seconds for _, seconds in side] for side in in_turns(versions, [size] * _TURNS))
        low, ratio, high = statistics.quantiles([after / before for before, after in zip(old, new, strict=True)])
        times = f"{statistics.median(old) * 1e3:.1f} ms, then {statistics.median(new) * 1e3:.1f} ms"
        print(f"tree of {size}: {times}; time ratio {ratio:.2f} (quartiles {low:.2f}-{high:.2f})", flush=True)
    pairs = [(versions[1](1), versions[1]("bandwidth")) for _ in range(_TURNS // 2)]
    low, share, high = statistics.quantiles([least / seconds for (_, seconds), (_, least) in pairs])
    bandwidth = statistics.median(read / least for _, (read, least) in pairs) / 1e9
    print(f"plain step: {share:.0%} (quartiles {low:.0%}-{high:.0%}) of {bandwidth:.0f} GB/s", flush=True)


def report_answers(versions: list[Any], file: Path, per_category: int, max_tokens: int, runs: int) -> None:
    from edgekit.bench import first_of_each_category
    from edgekit.prompt_files import read_questions

    questions = first_of_each_category(read_questions(file), per_category)
    jobs = [{"prompt": question.text, "max_tokens": max_tokens} for question in questions]
    speeds = [
        [
            sum(tokens for tokens, _ in side) / sum(seconds for _, seconds in side)
            for side in in_turns(versions, jobs, run)
        ]
        for run in range(runs)
    ]
    old, new = map(statistics.median, zip(*speeds, strict=True))
    ratios = sorted(after / before for before, after in speeds)
    spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"
    print(f"{file.name}: {old:.1f} tokens/s, then {new:.1f}; speed ratio {spread}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--old", "--new"):
        parser.add_argument(name, nargs=2, metavar=("PYTHONPATH", "BUNDLE"), required=True)
    parser.add_argument("--prompts", type=Path, help="without it, steps are timed")
    for name, default in {"per-category": 3, "runs": 3, "max-tokens": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        versions = [stack.enter_context(version(*each)) for each in (arguments.old, arguments.new)]
        if arguments.prompts:
            report_answers(versions, arguments.prompts, arguments.per_category, arguments.max_tokens, arguments.runs)
        else:
            report_steps(versions)


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1:2] == ["serve"] else main()
