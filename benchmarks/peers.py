"""Decoding speed on Spec-Bench: edgekit and its peers take turns on each prompt, in one run."""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from peer_runners import CONTEXT, Prompt, Runner, edgekit_runner, genai_runner, llama_cpp_runner, transformers_runner

from edgekit.bench import first_of_each_category
from edgekit.cli.tables import print_table
from edgekit.model import Model
from edgekit.prompt_files import read_questions
from edgekit.runtimes.request_builder import encode_prompt
from edgekit.runtimes.session import Session

_HOPELESS = 0.4
"""A runner below this share of the fastest peer's speed on a prompt is not timed on it again."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--draft", action="append", default=["none"], help="for edgekit; repeatable")
    parser.add_argument("--llama-cpp", nargs=2, type=Path, metavar=("TOOLS", "GGUF"))
    parser.add_argument(
        "--setting", action="append", default=[], metavar="NAME:FLAGS", help="of llama-server; repeatable"
    )
    parser.add_argument("--genai", type=Path, help="a folder from onnxruntime-genai's builder")
    parser.add_argument("--transformers", nargs=2, metavar=("MODEL", "ASSISTANT"))
    for name, default in {"per-category": 6, "runs": 3, "max-tokens": 128}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()

    session = Session(arguments.bundle, backend="cpu", context=CONTEXT)
    questions = first_of_each_category(read_questions(arguments.prompts), arguments.per_category)
    prompts = [Prompt(each.category, each.text, encode_prompt(session, each.text)[0]) for each in questions]
    threads, step_bytes = session.profile.threads, session.bundle.step_bytes()
    with ExitStack() as stack:
        model = stack.enter_context(Model(session))
        ours = [edgekit_runner(f"edgekit --draft {draft}", model, step_bytes, draft) for draft in arguments.draft]
        tools, gguf = arguments.llama_cpp or (Path(), Path())
        peers = [stack.enter_context(llama_cpp_runner(tools, gguf, threads, each)) for each in arguments.setting]
        peers += [genai_runner(arguments.genai, threads)] if arguments.genai else []
        peers += [transformers_runner(threads, *arguments.transformers)] if arguments.transformers else []
        bandwidths, totals = list[float](), defaultdict[str, list[list[tuple[int, float]]]](list)
        ours[0] = between_reads(ours[0], session, bandwidths)
        for number, prompt in enumerate(prompts, 1):
            for name, runs in take_turns(ours, peers, prompt, arguments.runs, arguments.max_tokens).items():
                totals[name].append(runs)
            print(f"{number} of {len(prompts)} prompts", file=sys.stderr)

    speeds = {name: [rate(run) for run in zip(*results, strict=True)] for name, results in totals.items()}
    bandwidth = statistics.median(bandwidths)
    print(f"{session.profile.device}, {session.profile.kernels}, {threads} threads, {bandwidth / 1e9:.1f} GB/s")
    # The cache that a typical step of our plain answers reads. Peers' are at least as large.
    counts = [runs[0][0] for runs in totals[ours[0].name]]
    cached = sum(count * (len(x.tokens) + count / 2) for x, count in zip(prompts, counts, strict=True)) / sum(counts)
    report(ours, peers, speeds, bandwidth, session.bundle.target.cache_bytes(int(cached)))


def between_reads(runner: Runner, session: Session, bandwidths: list[float]) -> Runner:
    """On a shared host the bandwidth changes within minutes, so it is measured on both sides of each answer."""

    def answer(prompt: Prompt, most: int) -> tuple[int, float]:
        bandwidths.append(session.backend.measure_bandwidth())
        result = runner.answer(prompt, most)
        bandwidths.append(session.backend.measure_bandwidth())
        return result

    return runner._replace(answer=answer)


def take_turns(
    ours: list[Runner], peers: list[Runner], prompt: Prompt, runs: int, most: int
) -> dict[str, list[tuple[int, float]]]:
    results = {runner.name: [runner.answer(prompt, most)] for runner in (*ours, *peers)}
    least = _HOPELESS * max((rate(results[peer.name]) for peer in peers), default=0)
    for run in range(1, runs):
        for runner in [*ours, *peers][:: -1 if run % 2 else 1]:
            own = results[runner.name]
            own.append(own[0] if rate(own[:1]) < least else runner.answer(prompt, most))
    return results


def rate(answers: Sequence[tuple[int, float]]) -> float:
    return sum(tokens for tokens, _ in answers) / (sum(seconds for _, seconds in answers) or 1)


def report(
    ours: list[Runner], peers: list[Runner], speeds: dict[str, list[float]], bandwidth: float, cache_bytes: float
) -> None:
    def spread(figures: list[float], places: int) -> str:
        return "{:.{places}f} ({:.{places}f}-{:.{places}f})".format(
            statistics.median(figures), min(figures), max(figures), places=places
        )

    fastest = max((speeds[runner.name] for runner in peers or ours[:1]), key=statistics.median)
    rows = []
    for runner in (*ours, *peers):
        ratios = [own / best for own, best in zip(speeds[runner.name], fastest, strict=True)]
        limit = bandwidth / (runner.weight_bytes + cache_bytes)
        rows.append([runner.name, spread(speeds[runner.name], 1), spread(ratios, 2), f"{limit:.1f}"])
    print_table(["", "tokens/s", "against the fastest peer", "limit without drafts"], rows)


if __name__ == "__main__":
    main()
