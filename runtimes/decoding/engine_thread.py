"""The one thread that uses a loaded model. Python runs signal handlers elsewhere, so nothing cuts its work short.

Callers share only SimpleQueues with it. A lock, such as those in an executor or a Condition, could be left held by
Ctrl-C, or be wanted again by a signal handler.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar

from edgekit.errors import InputError

_SIGNAL_SECONDS = 0.2
_T = TypeVar("_T")


class Caller(Protocol):
    """Runs work where it may use the model, and returns its result."""

    def __call__(self, work: Callable[[], _T], /) -> _T: ...


def receive(queue: SimpleQueue[_T]) -> _T:
    """The next item. It wakes now and then, since a signal that comes just before a wait does not interrupt it."""
    if on_engine_thread():
        raise InputError("A `__del__` method can close a model or cancel a stream, but cannot wait for either.")
    while True:
        with contextlib.suppress(Empty):
            return queue.get(timeout=_SIGNAL_SECONDS)


class EngineThread:
    """Runs jobs in order. It outlives them, since ONNX Runtime captures its CUDA graphs anew for each thread."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._running = threading.Lock()
        """Held by the thread, and never waited for."""
        weakref.finalize(self, self._jobs.put, None).atexit = False

    @property
    def is_running(self) -> bool:
        return self._running.locked()

    def post(self, job: Callable[[], None]) -> None:
        """Queues a job that raises nothing, and starts the thread if need be."""
        if sys.is_finalizing():
            raise InputError("The model cannot run while Python exits.")
        self._jobs.put(job)
        if not self.is_running:
            _Thread(target=_serve, args=(self._jobs, self._running), name="edgekit", daemon=True).start()

    def call(self, work: Callable[[], _T]) -> _T:
        outcome: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        def job() -> None:
            try:
                outcome.put((work(), None))
            except BaseException as error:
                outcome.put((None, error))

        self.post(job)
        result: _T
        result, error = receive(outcome)
        if error:
            raise error
        return result

    def stop(self) -> None:
        """Ends the thread after the jobs so far. A later job starts another."""
        self._jobs.put(None)


def on_engine_thread() -> bool:
    """True also in a `__del__` that the garbage collector runs there, which must not wait for the thread."""
    return isinstance(threading.current_thread(), _Thread)


class _Thread(threading.Thread):
    pass


def _serve(jobs: "SimpleQueue[Callable[[], None] | None]", running: threading.Lock) -> None:
    while not jobs.empty() and running.acquire(blocking=False):  # a job may have come as it stopped
        try:
            while job := jobs.get():
                job()
                del job  # or an idle thread would keep a dropped model alive
        finally:
            running.release()
