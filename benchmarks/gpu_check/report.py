"""The report: plain text that is on the disk as soon as it is known, since the machine may not last."""

import os
import threading
from enum import Enum
from pathlib import Path


class Outcome(Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    NOT_RUN = "not run"


class Report:
    def __init__(self, path: Path) -> None:
        """An earlier report is added to, so that parts can run one at a time."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self.last: Outcome | None = None
        self._path, self._lock = path, threading.Lock()
        self._names: dict[Outcome, list[str]] = {outcome: [] for outcome in Outcome}

    def note(self, text: str) -> None:
        with self._lock, self._path.open("a", encoding="utf-8") as file:
            print(text, file=file, flush=True)
            os.fsync(file.fileno())
            print(text.encode("ascii", "replace").decode(), flush=True)

    def result(self, name: str, outcome: Outcome, detail: str = "") -> None:
        self.last = outcome
        self._names[outcome].append(name)
        self.note(f"{outcome.value:<8} {name}" + "".join(f"\n    {line}" for line in detail.splitlines()))

    def conclude(self) -> int:
        """Gives the exit status."""
        failed, not_run = self._names[Outcome.FAILED], self._names[Outcome.NOT_RUN]
        self.note(f"\n## {len(self._names[Outcome.PASSED])} passed, {len(failed)} failed, {len(not_run)} not run")
        for heading, names in (("Failed", failed), ("Not run", not_run)):
            if names:
                self.note(f"{heading}: {', '.join(names)}")
        print(f"The report is {self._path}")
        return 1 if failed else 2 if not_run else 0
