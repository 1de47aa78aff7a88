"""Streams of generated text, for threads and for asyncio."""

import asyncio
import contextlib
from collections.abc import Callable

from edgekit.runtimes.decoding.request import Request
from edgekit.runtimes.decoding.result import Result
from edgekit.runtimes.decoding.scheduler import Scheduler, Ticket


class Stream:
    """An iterator over pieces of text. The model works only while some thread is asking for a piece."""

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._scheduler, self._request, self._ticket = scheduler, request, Ticket(request)

    @property
    def result(self) -> Result | None:
        """None until the stream has ended or been cancelled."""
        if self._request.cancelled:
            self._scheduler.wait([self._ticket], lambda: bool(self._request.finish_reason))
        return self._request.result() if self._request.finish_reason else None

    @property
    def drafter(self) -> str | None:
        """The name of the drafter that supplied the latest piece. None if the model wrote it unaided."""
        return self._request.suppliers[self._ticket.delivered - 1] if self._ticket.delivered else None

    def cancel(self) -> None:
        """Ends the stream after the current round. Any thread or signal handler may call it."""
        self._request.cancelled = True

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        ticket = self._ticket
        if not _has_news(ticket):
            self._scheduler.wait([ticket], lambda: _has_news(ticket))
        if (piece := _deliver(ticket)) is None:
            raise StopIteration
        return piece


class AsyncStream:
    """A `Stream` for `async for`. Once started, it runs on a thread until it ends, is cancelled or is dropped."""

    def __init__(self, scheduler: Scheduler, make_request: Callable[[], Request]) -> None:
        self._scheduler, self._make_request = scheduler, make_request
        self._ticket: Ticket | None = None
        self._stepped = asyncio.Event()
        self._is_cancelled = False

    @property
    def result(self) -> Result | None:
        """None until the stream has ended."""
        return self._ticket.request.result() if self._ticket and self._ticket.request.finish_reason else None

    def cancel(self) -> None:
        """Ends the stream after the current round, as cancelling the task that awaits it does."""
        self._is_cancelled = True
        if self._ticket:
            self._ticket.request.cancelled = True

    def __aiter__(self) -> "AsyncStream":
        return self

    async def __anext__(self) -> str:
        try:
            ticket = await self._start()
            while not _has_news(ticket):
                await self._stepped.wait()
                self._stepped.clear()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if (piece := _deliver(ticket)) is None:
            raise StopAsyncIteration
        return piece

    async def _start(self) -> Ticket:
        """Builds and submits the request once. Tokenizing and compiling a grammar are slow, so a thread does it."""
        if not self._ticket:
            request = await asyncio.to_thread(self._make_request)
            loop, stepped = asyncio.get_running_loop(), self._stepped

            def notify() -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(stepped.set)

            request.cancelled = self._is_cancelled
            self._ticket = Ticket(request, notify)
            self._scheduler.start(self._ticket)
        return self._ticket


def _has_news(ticket: Ticket) -> bool:
    return ticket.delivered < len(ticket.request.pieces) or bool(ticket.request.finish_reason)


def _deliver(ticket: Ticket) -> str | None:
    """The next piece, or None at the end."""
    request = ticket.request
    if ticket.delivered == len(request.pieces):
        if request.error:
            raise request.error
        return None
    ticket.delivered += 1
    return request.pieces[ticket.delivered - 1].text
