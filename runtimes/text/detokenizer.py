"""Turns tokens into text one at a time, holding back what a later token could still change."""

from collections.abc import Callable

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4  # bytes, and so tokens


class Detokenizer:
    def __init__(self, decode: Callable[[tuple[int, ...]], str], stop: list[str], preceding: list[int]) -> None:
        """`preceding` are the tokens that the text continues: some tokenizers drop a space that starts a text."""
        self.stopped = False
        self._decode = decode
        self._stop = stop
        self._held = ""
        # The tokens of the last piece. Decoding them with those that wait shows what the new ones add.
        endings = (tuple(preceding[-count:]) for count in range(1, _LONGEST_CHARACTER + 1))
        self._known = next((ending for ending in endings if _INCOMPLETE not in decode(ending)), ())
        self._waiting: tuple[int, ...] = ()

    def push(self, token: int) -> str:
        self._waiting += (token,)
        piece = self._waiting_text()
        if not piece or piece[-1] == _INCOMPLETE:
            return ""
        self._known, self._waiting = self._waiting, ()
        return self._release(piece) if self._stop else piece

    def flush(self) -> str:
        """Ends the text. Bytes that never completed a character become U+FFFD."""
        if self.stopped:
            return ""
        piece = self._release(self._waiting_text())
        return piece if self.stopped else piece + self._held

    def _waiting_text(self) -> str:
        known, text = self._decode(self._known), self._decode(self._known + self._waiting)
        # With byte fallback, one bad byte spoils a whole run of bytes, those already delivered included.
        return text[len(known) :] if text.startswith(known) else self._decode(self._waiting)

    def _release(self, piece: str) -> str:
        text = self._held + piece
        if matches := [start for stop in self._stop if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(matches)]
        starts = range(len(text))
        safe = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stop)), len(text))
        self._held = text[safe:]
        return text[:safe]
