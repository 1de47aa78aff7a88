"""Runs GPU tests. A fault spoils a CUDA context until its process ends, so after one the rest get a new process."""

import json
import tempfile
import time
from collections import deque
from pathlib import Path

from gpu_check.processes import Runner, ending, out_of_time
from gpu_check.report import Outcome, Report

MARK = "@@journal "
"""Starts the lines of tests/support/journal.py."""
_LAST_LINES = 30


class Suite:
    def __init__(self, name: str, report: Report, runner: Runner) -> None:
        self._name, self._report, self._runner = name, report, runner
        self._waiting: list[str] = []
        self._finished: list[str] = []
        self._running: str | None = None
        self._output: deque[str] = deque(maxlen=_LAST_LINES)

    def run(self, pytest_arguments: list[str], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with tempfile.TemporaryDirectory() as folder:
            done = Path(folder) / "finished.json"
            command = ["-m", "pytest", "-o", "addopts=", "-p", "support.journal", f"--finished={done}", "-q"]
            while True:
                done.write_text(json.dumps(self._finished), encoding="utf-8")
                before, self._running = len(self._finished), None
                left = max(deadline - time.monotonic(), 0)
                status = self._runner.run(self._runner.python(*command, *pytest_arguments), left, self._take)
                if status is None:
                    running = f" {self._running} was running." if self._running else ""
                    name = f"{self._name}: {len(self._waiting) or 'all'} left"
                    return self._report.result(name, Outcome.NOT_RUN, out_of_time(seconds) + running)
                last_words = "\n".join([*self._output, ending(status)])
                if self._running:
                    self._finish(self._running, Outcome.FAILED, last_words)
                elif len(self._finished) == before or status not in (0, 1, 2):  # 2: it stopped itself
                    lacks = any("ModuleNotFoundError" in line for line in self._output)
                    return self._report.result(self._name, Outcome.NOT_RUN if lacks else Outcome.FAILED, last_words)
                if not self._waiting:
                    return None

    def _take(self, line: str) -> None:
        if MARK not in line:
            self._output.extend(filter(None, [line]))
            return
        entry = json.loads(line.partition(MARK)[2])
        if "waiting" in entry:
            self._waiting = entry["waiting"]
        elif "outcome" in entry:
            self._finish(entry["test"], Outcome[entry["outcome"]], entry["detail"])
        else:
            self._running = entry["test"]
            self._output.clear()

    def _finish(self, test: str, outcome: Outcome, detail: str) -> None:
        self._report.result(test, outcome, detail)
        self._finished.append(test)
        self._waiting = [each for each in self._waiting if each != test]
        self._running = None
