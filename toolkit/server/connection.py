"""An HTTP connection that drops a client which has stopped reading."""

import asyncio
import socket

from uvicorn.protocols.http.h11_impl import H11Protocol

_STALL_SECONDS, _CHECKS = 30.0, 30
_SEND_BUFFER = 1 << 17  # left alone it grows to megabytes, which would hide both a stall and slow progress


class Connection(H11Protocol):
    """Aborting it frees the unsent bytes, and ends its request as any disconnect does."""

    _watch: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        transport.set_write_buffer_limits(0)  # so that writing pauses for even a reply's last few bytes

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check(0, 0)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._watch:
            self._watch.cancel()

    def _check(self, unsent_before: int, idle_checks: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        idle_checks = idle_checks + 1 if unsent == unsent_before else 0
        if idle_checks == _CHECKS:
            self.transport.abort()
        elif unsent:
            self._watch = self.loop.call_later(_STALL_SECONDS / _CHECKS, self._check, unsent, idle_checks)
