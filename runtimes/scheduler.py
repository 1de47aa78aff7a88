"""Continuous batching: decides which requests share each step. Private methods run on the engine's thread."""

import atexit
import heapq
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import TypeVar

from edgekit.errors import InputError
from edgekit.runtimes.decoding.engine_thread import EngineThread, on_engine_thread
from edgekit.runtimes.decoding.request import Request
from edgekit.runtimes.session import Session

LOOK_AHEAD = 8
"""Unread pieces at which a stream pauses. Until then it stays in the batch while its reader is busy."""
_CHECKS_A_STEP = 64
"""Requests outside the batch whose deadlines are checked, on average."""
_T = TypeVar("_T")

_schedulers: "weakref.WeakSet[Scheduler]" = weakref.WeakSet()


@dataclass(eq=False)
class Ticket:
    """A request, and what its caller may see of it: the request itself changes in the middle of a step."""

    request: Request
    notify: Callable[[], None]
    """Called from the engine's thread at the end, and if `is_streamed` after each step that makes pieces."""
    is_streamed: bool = False
    pauses: bool = False
    """Whether it waits for a reader that has fallen behind."""
    made: int = 0
    delivered: int = 0
    is_done: bool = False
    arrival: int = field(default_factory=itertools.count().__next__)
    is_queued: bool = False
    is_committing: bool = False
    """Whether another thread has the request, to take it through a slow grammar."""


class Scheduler:
    def __init__(self, session: Session) -> None:
        self._session: Session | None = session
        self._refusal = ""
        """Why no more work is done, once that is so."""
        self._is_busy = False
        self._reset()
        self._thread.post(lambda: None)  # from Python 3.12, an atexit handler that closes the model could not start it
        _schedulers.add(self)

    @property
    def session(self) -> Session:
        if (session := self._session) is None or self._refusal:
            raise InputError(self._refusal)
        return session

    def submit(self, tickets: Iterable[Ticket]) -> None:
        """Starts or resumes requests. One whose ticket is dropped leaves."""
        self._thread.post(partial(self._admit, list(tickets)))

    def cancel(self, tickets: Iterable[Ticket]) -> None:
        if (unfinished := [ticket for ticket in tickets if not ticket.is_done]) and not sys.is_finalizing():
            for ticket in unfinished:
                ticket.request.cancelled = True
            self.submit(unfinished)

    def alone(self, work: Callable[[], _T]) -> _T:
        """Runs `work` between two steps."""
        return self._thread.call(partial(self._use_model, work))

    def close(self) -> None:
        """Frees the model after the current step, and fails the unfinished requests."""
        if self._session and not sys.is_finalizing():
            self._refusal = "The model has been closed."
            (self._thread.post if on_engine_thread() else self._thread.call)(self._free)

    def _reset(self) -> None:
        self._thread = EngineThread()
        self._tickets: dict[int, weakref.ref[Ticket]] = {}
        """All that are unfinished, by arrival."""
        self._queue: list[int] = []
        """A heap of the arrivals of those that are not paused. The first few are the batch."""
        self._is_step_posted = False
        self._steps = self._checked_at = 0

    def _use_model(self, work: Callable[[], _T]) -> _T:
        if self._refusal:
            raise InputError(self._refusal)
        self._is_busy = True
        try:
            return work()
        finally:
            self._is_busy = False

    def _admit(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            self._tickets[ticket.arrival] = weakref.ref(ticket)
            self._settle(ticket)
            if not ticket.is_done and not ticket.is_queued:
                ticket.is_queued = True
                heapq.heappush(self._queue, ticket.arrival)
        self._post_step()

    def _post_step(self) -> None:
        if self._session is None:
            self._thread.stop()
        elif not self._is_step_posted:
            self._is_step_posted = True
            self._thread.post(self._step)

    def _step(self) -> None:
        self._is_step_posted = False
        self._steps += 1
        if (self._steps - self._checked_at) * _CHECKS_A_STEP >= len(self._tickets):
            self._checked_at = self._steps
            self._settle_all()
        if not (session := self._session) or not (batch := self._batch(session.max_batch)):
            return
        if not session.backend.shares_passes:
            batch = [batch[self._steps % len(batch)]]
        postponed: dict[Request, int] = {}
        try:
            self._use_model(partial(session.step, [ticket.request for ticket in batch], postponed))
            for ticket in batch:
                if ticket.request in postponed:
                    arguments = ticket, postponed[ticket.request]
                    threading.Thread(target=self._commit_aside, args=arguments, name="edgekit-grammar").start()
                    ticket.is_committing = True
        except BaseException as error:  # a round that was cut short cannot be resumed
            for ticket in batch:
                if not ticket.request.finish_reason:
                    ticket.request.error = _as_exception(error)
        for ticket in batch:
            self._settle(ticket)
        self._post_step()

    def _batch(self, most: int) -> list[Ticket]:
        """The earliest requests that want a step. One that is with its grammar keeps its place, as it has a cache."""
        tickets: list[Ticket] = []
        while self._queue and len(tickets) < most:
            if (reference := self._tickets.get(heapq.heappop(self._queue))) and (ticket := reference()):
                self._settle(ticket)
                is_paused = ticket.pauses and ticket.made >= ticket.delivered + LOOK_AHEAD
                ticket.is_queued = not ticket.is_done and not is_paused
                if ticket.is_queued:
                    tickets.append(ticket)
        for ticket in tickets:
            heapq.heappush(self._queue, ticket.arrival)
        return [ticket for ticket in tickets if not ticket.is_committing]

    def _commit_aside(self, ticket: Ticket, token: int) -> None:
        """Runs on a thread of its own, so that a slow grammar holds up no other request."""
        request, start = ticket.request, perf_counter()
        try:
            request.commit(token, None)
        except BaseException as error:
            request.error = _as_exception(error)
        if request.stats.rounds:
            request.stats.decode_seconds += (seconds := perf_counter() - start)
            request.stats.host_seconds += seconds
        self._thread.post(partial(self._take_back, ticket))

    def _take_back(self, ticket: Ticket) -> None:
        ticket.is_committing = False
        self._admit([ticket])

    def _settle(self, ticket: Ticket) -> None:
        """Ends the request if it must end, and tells its caller what is new."""
        if ticket.is_committing:
            return
        request = ticket.request
        try:
            if request.error:
                request.fail(request.error)
            elif request.is_overdue():
                request.finish("cancelled" if request.cancelled else "timeout")
            elif self._refusal:
                request.fail(InputError(self._refusal))
        except BaseException as error:  # its caller must hear of it, or would wait for ever
            request.error, request.finish_reason = _as_exception(error), "cancelled"
        has_news, ticket.made = ticket.is_streamed and len(request.pieces) > ticket.made, len(request.pieces)
        if request.finish_reason:
            self._tickets.pop(ticket.arrival, None)
            has_news, ticket.is_done = not ticket.is_done, True
        if has_news:
            ticket.notify()

    def _unfinished(self) -> list[Ticket]:
        tickets = [ticket for reference in self._tickets.values() if (ticket := reference())]
        if len(tickets) < len(self._tickets):
            self._tickets = {ticket.arrival: weakref.ref(ticket) for ticket in tickets}
        return tickets

    def _settle_all(self) -> None:
        for ticket in self._unfinished():
            self._settle(ticket)

    def _cancel_all(self) -> None:
        for ticket in self._unfinished():
            ticket.request.cancelled = True

    def _free(self) -> None:
        session, self._session = self._session, None
        self._settle_all()
        self._thread.stop()
        if session:
            session.backend.close()

    def _continue_in_child(self) -> None:
        """A forked child has no engine thread, and none of the callers that its requests had."""
        for ticket in self._unfinished():
            ticket.is_committing = False
            ticket.request.error = InputError("This request began before the process forked. Make it again.")
        self._settle_all()
        self._reset()
        if self._session and (self._is_busy or not self._session.backend.survives_fork):
            cause = "was in use" if self._is_busy else f"was on the {self._session.backend.name} backend"
            self._refusal = f"The model {cause} when this process was forked. Load it again here, or use `spawn`."
            self._session = None  # which is not for this process to close


def _as_exception(error: BaseException) -> Exception:
    """A panic in a Rust library is no Exception."""
    return error if isinstance(error, Exception) else RuntimeError(error)


@atexit.register
def _rest() -> None:
    """Waits for steps in progress, since native libraries are about to be unloaded."""
    for scheduler in list(_schedulers):
        if scheduler._thread.is_running:
            scheduler._thread.call(scheduler._cancel_all)


def _after_fork() -> None:
    for scheduler in list(_schedulers):
        scheduler._continue_in_child()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_after_fork)
