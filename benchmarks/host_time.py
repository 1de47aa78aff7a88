"""The host's time in a 16-node round that no GPU work hides: from the end of one step to the launch of the next.

It needs no GPU. Run it through tests/twin/run.py, with `--fast`. The cpu backend answers first, and the cuda backend
then replays those results without running a kernel. A real driver's calls add to the time.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

from edgekit.bench import first_of_each_category
from edgekit.model import Model
from edgekit.prompt_files import read_questions
from edgekit.runtimes.backends.contract import Backend, Segment
from edgekit.runtimes.backends.cuda import CudaBackend
from edgekit.runtimes.backends.cuda.kernels import Kernels
from edgekit.runtimes.decoding.planner import FixedPlanner
from edgekit.runtimes.sampling.params import GREEDY
from edgekit.runtimes.sampling.scores import Scores
from edgekit.runtimes.session import Session

NODES, DRAFT = 16, "suffix,recycling"


class IdleGpu:
    """Stands in for the driver's launches, and times the gaps between steps."""

    def __init__(self) -> None:
        self.results: list[Scores] = []
        self.backend: CudaBackend | None = None
        self.gaps: list[float] = []
        self._ended = 0.0
        self._running: Scores | None = None

    def launch_graph(self, *arguments: Any) -> tuple[int]:
        gap = time.perf_counter() - self._ended
        self._running = self.results.pop(0)
        if len(self._running.candidates) == NODES:
            self.gaps.append(gap)
        return (0,)

    def wait(self, *arguments: Any) -> tuple[int]:
        if self.backend and self._running and (rows := len(self._running.candidates)):
            self.backend.step._candidates[:rows] = self._running.candidates
            self.backend.step._probs[:rows] = self._running.probs
        self._running, self._ended = None, time.perf_counter()
        return (0,)


def answer_all(session: Session, backend: Backend, prompts: list[str]) -> list[list[int]]:
    session.backend = backend
    session.use_planner(FixedPlanner(NODES))
    model = Model(session)
    return [model.generate(x, max_tokens=128, draft=DRAFT, remember=False, **GREEDY).token_ids for x in prompts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    prompts = [question.text for question in first_of_each_category(read_questions(arguments.prompts), 1)]
    session, gpu, recorded = Session(arguments.bundle, backend="cpu"), IdleGpu(), list[Scores]()
    cpu, run = session.backend, session.backend.run

    def recording(graph: str, segments: list[Segment]) -> list[Scores]:
        recorded.extend(scores := run(graph, segments))
        return scores

    with patch.object(cpu, "run", recording):
        texts = answer_all(session, cpu, prompts)
    with (
        patch.multiple(Kernels, prepare=lambda *_: None, function=lambda *_: None),
        patch.multiple(
            "cuda.bindings.driver",
            cuGraphLaunch=gpu.launch_graph,
            cuStreamSynchronize=gpu.wait,
            cuLaunchKernel=lambda *_: (0,),
            cuLaunchKernelEx=lambda *_: (0,),
        ),
    ):
        gpu.backend = CudaBackend(session.bundle, cpu.options)
        gpu.backend.max_rows, medians = cpu.max_rows, []
        for _ in range(arguments.runs):
            gpu.results, gpu.gaps = list(recorded), []
            if answer_all(session, gpu.backend, prompts) != texts:
                raise SystemExit("The replay has left the recorded text.")
            medians.append(1e3 * statistics.median(gpu.gaps))
        gpu.backend.close()
    print(f"{statistics.median(medians):.3f} ms ({min(medians):.3f}-{max(medians):.3f}), over {len(gpu.gaps)} rounds")


if __name__ == "__main__":
    main()
