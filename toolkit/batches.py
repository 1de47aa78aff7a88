"""Runs any number of requests to their ends, a few at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue

from edgekit.errors import EdgekitError
from edgekit.runtimes.decoding.engine_thread import receive
from edgekit.runtimes.decoding.request import Request
from edgekit.runtimes.decoding.result import Result
from edgekit.runtimes.scheduler import Scheduler, Ticket


def run_batch(
    scheduler: Scheduler, builders: Sequence[Callable[[], Request]], returns_errors: bool
) -> list[Result | EdgekitError]:
    """Builds each request shortly before its turn, since it may hold a grammar and drafters of its own."""
    outcomes: dict[int, Result | EdgekitError] = {}
    tickets: dict[int, Ticket] = {}
    ended: SimpleQueue[int] = SimpleQueue()
    most = 2 * scheduler.session.max_batch

    def fail(index: int, error: Exception) -> None:
        if not returns_errors or not isinstance(error, EdgekitError):
            raise error
        outcomes[index] = error.with_traceback(None)  # whose frames would keep the request's cache

    try:
        while len(outcomes) < len(builders):
            built = []
            while len(tickets) < most and (index := len(outcomes) + len(tickets)) < len(builders):
                try:
                    tickets[index] = Ticket(builders[index](), partial(ended.put, index))
                    built.append(tickets[index])
                except EdgekitError as error:
                    fail(index, error)
            if built:
                scheduler.submit(built)
            if tickets:
                request = tickets.pop(index := receive(ended)).request
                if request.error:
                    fail(index, request.error)
                else:
                    outcomes[index] = request.result()
    finally:  # after an error or Ctrl-C
        scheduler.cancel(tickets.values())
    return [outcomes[index] for index in range(len(builders))]
