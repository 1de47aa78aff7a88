"""A Jinja chat template. It is untrusted code, so a subprocess renders it, with limits on time and memory."""

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from edgekit.errors import InputError, ResourceError

MOST_SECONDS, MOST_BYTES, LONGEST_TEXT = 2.0, 512 << 20, 1 << 23
_RUN_WORKER = "import sys; sys.path[:] = sys.argv[4:]; import runpy; runpy.run_path(sys.argv[3], run_name='__main__')"
"""Sets sys.path first, since Python starts with the working folder on it, which may be an untrusted bundle."""


class MessagesRefusedError(InputError):
    """The template has raised an error, and has met no limit. It might take the same messages in another shape."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], date: datetime | None = None) -> None:
        self._source, self._date = source, date and date.isoformat()
        self._defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **special_tokens}
        self._ask(None, "The model's chat template is not valid: {}. Use a raw prompt.")

    def render(self, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]) -> str:
        names = {**self._defaults, **arguments, "messages": messages}
        return self._ask(names, "The model's chat template cannot render these messages: {}")

    def _ask(self, names: dict[str, Any] | None, failure: str) -> str:
        try:
            reply = WORKER.ask(json.dumps([self._source, names, self._date, LONGEST_TEXT], default=_as_json))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(failure.format(error)) from error
        if "error" in reply:
            raise (MessagesRefusedError if names else InputError)(failure.format(reply["error"]))
        if "limit" in reply:
            raise InputError(failure.format(reply["limit"]))
        return str(reply["result"])


def _as_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"they hold a {type(value).__name__}, which is not JSON")


class _Worker:
    """The subprocess that runs template_worker.py. All of a program's models share it."""

    _process: "subprocess.Popen[bytes] | None"

    def __init__(self) -> None:
        self._forget()
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):  # Windows has no fork
            os.register_at_fork(after_in_child=self._forget)

    def start(self) -> "subprocess.Popen[bytes]":
        """Starts the subprocess if need be and returns at once, so that it can get ready while a model loads."""
        with self._lock:
            if self._process and self._process.poll() is not None:
                self._stop()
            if not self._process:
                script = Path(__file__).with_name("template_worker.py")
                arguments = map(str, (MOST_SECONDS, MOST_BYTES, script, *filter(None, sys.path)))
                pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                try:  # in its own session, which Ctrl-C does not reach
                    command = [sys.executable, "-S", "-B", "-c", _RUN_WORKER, *arguments]
                    self._process = subprocess.Popen(command, **pipes, start_new_session=True)
                except OSError as error:
                    raise ResourceError(f"Cannot start Python for the chat template: {error.strerror}.") from error
            return self._process

    def ask(self, question: str) -> dict[str, Any]:
        with self._lock:
            process, reply = self.start(), b""
            assert process.stdin and process.stdout
            try:
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(question.encode() + b"\n")
                    process.stdin.flush()
                reply = process.stdout.readline()
            finally:
                if not reply.endswith(b"\n"):  # it has died, or an interrupt has left it out of step
                    self._stop()
        if reply.endswith(b"\n"):
            return dict(json.loads(reply))
        is_slow = process.returncode == -signal.SIGPROF
        return {"limit": f"it runs for over {MOST_SECONDS:g} s" if is_slow else f"it ended with {process.returncode}"}

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(OSError), process:
                process.kill()

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._process = None


WORKER = _Worker()
