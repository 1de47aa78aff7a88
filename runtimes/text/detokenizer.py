"""Turns tokens into text one at a time, holding back what a later token could still change."""

from collections.abc import Callable

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    def __init__(self, decode: Callable[[tuple[int, ...]], str], stop: list[str], preceding: list[int]) -> None:
        """`preceding` is the token before the first, if any: some tokenizers drop a space that starts a text."""
        self.stopped = False
        self._decode = decode
        self._stop = stop
        self._held = ""
        # The tokens of the last piece and those that wait. Decoding them together shows what the new ones add.
        self._window = tuple(preceding) if _INCOMPLETE not in decode(tuple(preceding)) else ()
        self._known_tokens = len(self._window)
        self._known_text = len(decode(self._window))

    def push(self, token: int) -> str:
        self._window += (token,)
        text = self._decode(self._window)
        if len(text) <= self._known_text or text.endswith(_INCOMPLETE):
            return ""
        piece = text[self._known_text :]
        self._window = self._window[self._known_tokens :]
        self._known_tokens = len(self._window)
        self._known_text = len(self._decode(self._window))
        return self._release(piece) if self._stop else piece

    def flush(self) -> str:
        """Ends the text. Bytes that never completed a character become U+FFFD."""
        if self.stopped:
            return ""
        piece = self._release(self._decode(self._window)[self._known_text :])
        return piece if self.stopped else piece + self._held

    def _release(self, piece: str) -> str:
        text = self._held + piece
        if matches := [start for stop in self._stop if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(matches)]
        starts = range(len(text))
        safe = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stop)), len(text))
        self._held = text[safe:]
        return text[:safe]
