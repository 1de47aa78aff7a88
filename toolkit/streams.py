"""Streams of generated text, for threads and for asyncio."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from queue import SimpleQueue

from edgekit.runtimes.decoding.engine_thread import receive
from edgekit.runtimes.decoding.request import Request
from edgekit.runtimes.decoding.result import Result
from edgekit.runtimes.scheduler import Scheduler, Ticket
from edgekit.runtimes.text.answer_parser import Part


class Stream:
    """An iterator over pieces of text. It starts when first asked for one, and runs at most a few pieces ahead."""

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._scheduler, self._request, self._news = scheduler, request, SimpleQueue[None]()
        self._ticket = Ticket(request, partial(self._news.put, None), is_streamed=True, pauses=True)

    @property
    def result(self) -> Result | None:
        """None until the stream has ended or been cancelled."""
        ticket = self._ticket
        if self._request.cancelled:
            self._wait(lambda: ticket.is_done)
        is_over = ticket.is_done and (self._request.cancelled or ticket.delivered == ticket.made)
        return self._request.result() if is_over else None

    @property
    def drafter(self) -> str | None:
        """The name of the drafter that supplied the latest piece. None if the model wrote it unaided."""
        return self._request.suppliers[self._ticket.delivered - 1] if self._ticket.delivered else None

    def cancel(self) -> None:
        """Ends the stream after the current round. Any thread or signal handler may call it."""
        self._request.cancelled = True
        self._scheduler.cancel([self._ticket])

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        return next(part.text for part in self.parts() if part.text)

    def parts(self) -> Iterator[Part]:
        """Yields reasoning, content and calls as they are found, in place of the text alone."""
        while True:
            self._wait(partial(_has_news, self._ticket))
            if (part := _deliver(self._ticket)) is None:
                return
            yield part

    def _wait(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            self._scheduler.submit([self._ticket])
            receive(self._news)
        if self._ticket.is_done:
            self._news.put(None)  # for any other thread that waits


class AsyncStream:
    """A `Stream` for `async for`. Once started, it runs until it ends, is cancelled or is dropped."""

    def __init__(self, scheduler: Scheduler, make_request: Callable[[], Request]) -> None:
        self._scheduler, self._make_request = scheduler, make_request
        self._ticket: Ticket | None = None
        self._stepped = asyncio.Event()
        self._is_cancelled = False

    @property
    def result(self) -> Result | None:
        """None until the stream has ended."""
        return self._ticket.request.result() if self._ticket and self._ticket.is_done else None

    def cancel(self) -> None:
        """Ends the stream after the current round, as cancelling the task that awaits it does."""
        self._is_cancelled = True
        if self._ticket:
            self._scheduler.cancel([self._ticket])

    async def __aenter__(self) -> "AsyncStream":
        """Starts it, so that there is a `result` even if it is left before its first piece."""
        await self._start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Cancels it, and waits for the current round, so that `result` is there."""
        self.cancel()
        while self._ticket and not self._ticket.is_done:
            await self._stepped.wait()
            self._stepped.clear()

    def __aiter__(self) -> "AsyncStream":
        return self

    async def __anext__(self) -> str:
        while part := await self._next_part():
            if part.text:
                return part.text
        raise StopAsyncIteration

    async def parts(self) -> AsyncIterator[Part]:
        while part := await self._next_part():
            yield part

    async def _next_part(self) -> Part | None:
        try:
            ticket = await self._start()
            while not _has_news(ticket):
                await self._stepped.wait()
                self._stepped.clear()
        except asyncio.CancelledError:
            self.cancel()
            raise
        return _deliver(ticket)

    async def _start(self) -> Ticket:
        """Builds and submits the request once. Tokenizing and compiling a grammar are slow, so a thread does it."""
        if not self._ticket:
            request = await asyncio.to_thread(self._make_request)
            loop, stepped = asyncio.get_running_loop(), self._stepped

            def notify() -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(stepped.set)

            request.cancelled = self._is_cancelled
            self._ticket = Ticket(request, notify, is_streamed=True)
            self._scheduler.submit([self._ticket])
        return self._ticket


def _has_news(ticket: Ticket) -> bool:
    return ticket.is_done or ticket.delivered < ticket.made


def _deliver(ticket: Ticket) -> Part | None:
    """The next part, or None at the end."""
    request = ticket.request
    if ticket.delivered == ticket.made:
        if request.error:
            raise request.error
        return None
    ticket.delivered += 1
    return request.pieces[ticket.delivered - 1]
