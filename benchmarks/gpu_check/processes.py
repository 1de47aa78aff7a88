"""Runs a command in a process of its own, with a time limit, and passes on its lines as they come."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from subprocess import DEVNULL, PIPE, STDOUT

from gpu_check import ROOT


@dataclass(frozen=True)
class Runner:
    environment: dict[str, str]
    patience: float = 1
    on_twin: bool = False
    _groups: set[int] = field(default_factory=set)
    _interrupted: threading.Event = field(default_factory=threading.Event)

    def interrupt(self) -> None:
        """Ends what other threads are running. Ctrl-C reaches neither them nor their processes' sessions."""
        self._interrupted.set()
        for group in list(self._groups):
            _kill(group)

    def python(self, *arguments: str, twin_check: str = "--fast") -> list[str]:
        twin = [sys.executable, str(ROOT / "tests" / "twin" / "run.py"), *filter(None, [twin_check])]
        return [*(twin if self.on_twin else []), sys.executable, *arguments]

    def run(self, command: list[str], seconds: float, take_line: Callable[[str], None]) -> int | None:
        """The exit status, or None if it ran out of time."""
        with subprocess.Popen(
            command, cwd=ROOT, env=self.environment, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, start_new_session=True
        ) as process:
            is_late = threading.Event()

            def stop() -> None:
                is_late.set()
                _kill(process.pid)

            timer = threading.Timer(seconds, stop)
            try:
                timer.start()
                self._groups.add(process.pid)
                for line in () if self._interrupted.is_set() else process.stdout or ():
                    take_line(line.decode(errors="replace").rstrip())
                if self._interrupted.is_set():
                    raise KeyboardInterrupt
                status = process.wait()
                return None if is_late.is_set() and status < 0 else status
            finally:
                timer.cancel()
                self._groups.discard(process.pid)
                _kill(process.pid)


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def ending(status: int) -> str:
    return f"The process ended with {f'status {status}' if status >= 0 else signal.strsignal(-status)}."


def out_of_time(seconds: float) -> str:
    return f"It did not finish in {seconds:g} s. Either the board is slow, which PATIENCE=5 allows for, or it hangs."
