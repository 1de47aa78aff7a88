"""Times edgekit's steps beside llama.cpp's, taking turns, and then edgekit's start-up."""

import argparse
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from llama_cpp_tools import LlamaCpp

from edgekit.cli.tables import print_table
from edgekit.model import Model
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.profiler import time_tree
from edgekit.runtimes.sampling.params import GREEDY
from edgekit.runtimes.session import Session

CACHED = 512
STEPS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("gguf", type=Path, help="the same model for llama.cpp")
    parser.add_argument("tools", type=Path, help="the folder that holds llama-bench")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", default="", help="the tests whose names hold this, such as plain")
    arguments = parser.parse_args()

    session = Session(arguments.bundle, backend="cpu")
    peer = LlamaCpp(arguments.tools, arguments.gguf, session.profile.threads)
    print(f"{session.profile.device}, {session.profile.kernels}, {session.profile.threads} threads")
    compare(session, peer, arguments.runs, arguments.only)
    print(f"\nMemory reads at {session.backend.measure_bandwidth() / 1e9:.1f} GB/s.")
    del session
    starts = sorted(time_first_token(arguments.bundle) for _ in range(9))
    print(f"First token after {starts[4]:.2f} s from the command's start ({starts[0]:.2f} to {starts[-1]:.2f}).")


def compare(session: Session, peer: LlamaCpp, runs: int, only: str) -> None:
    model = Model(session)
    tests: dict[str, tuple[Callable[[], float], dict[str, int]]] = {
        "plain token, empty cache": (lambda: time_plain(model, 1), {"generate": STEPS}),
        f"plain token, {CACHED} cached": (lambda: time_plain(model, CACHED), {"generate": STEPS, "cached": CACHED}),
        f"4 tokens, {CACHED} cached": (lambda: time_verify(session, 4), {"prompt": 4, "cached": CACHED}),
        f"8 tokens, {CACHED} cached": (lambda: time_verify(session, 8), {"prompt": 8, "cached": CACHED}),
        f"prefill of {CACHED}": (lambda: time_prefill(model), {"prompt": CACHED, "repeats": 1}),
    }
    tests = {name: test for name, test in tests.items() if only in name}
    ours, theirs = defaultdict(list), defaultdict(list)
    for _ in range(runs):
        for name, (time_ours, settings) in tests.items():
            ours[name].append(time_ours())
            theirs[name].append(peer.best_seconds(**settings) / settings.get("generate", 1))
    rows = []
    for name in tests:
        ratios = sorted(slow / fast for slow, fast in zip(theirs[name], ours[name], strict=True))
        times = (f"{statistics.median(side[name]) * 1e3:.1f} ms" for side in (ours, theirs))
        rows.append([name, *times, f"{statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"])
    print_table(["", "edgekit", "llama.cpp", "speed ratio"], rows)


def prompt_of(tokens: int) -> str:
    """Counts up, so that the model does not stop. Each character is a token in SmolLM2."""
    return "".join(f"{number}," for number in range(1, tokens + 1))[:tokens]


def time_plain(model: Model, cached: int) -> float:
    """Through the public API, so that it includes Python's share."""
    runs = [
        model.generate(prompt_of(cached), raw=True, draft="none", max_tokens=STEPS + 1, **GREEDY).stats
        for _ in range(3)
    ]
    assert all((stats.prompt_tokens, stats.rounds) == (cached, STEPS) for stats in runs), "the prompt does not suit"
    return statistics.median(1 / stats.tokens_per_second for stats in runs)


def time_verify(session: Session, size: int) -> float:
    sequence = session.backend.new_sequence(TARGET)
    sequence.fill(CACHED)
    return statistics.median(time_tree(session.backend, sequence, size) for _ in range(7))


def time_prefill(model: Model) -> float:
    return model.generate(prompt_of(CACHED), raw=True, max_tokens=1, remember=False, **GREEDY).stats.time_to_first_token


def time_first_token(bundle: Path) -> float:
    command = [sys.executable, "-m", "edgekit", "run", str(bundle), "Why is the sky blue?", "--max-tokens=2"]
    command += ["--temperature=0", "--repetition-penalty=1"]
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        assert process.stdout and process.stdout.read(1), "edgekit run failed"
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


if __name__ == "__main__":
    main()
