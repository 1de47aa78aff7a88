"""Ends streamed text before a stop string."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

from edgekit.errors import InputError

MOST_STOPS, LONGEST_STOP = 1000, 1000


def checked_stops(stop: str | Sequence[str] | None) -> list[str]:
    strings = [stop] if isinstance(stop, str) else stop or []
    if not isinstance(strings, Sequence) or not all(isinstance(string, str) and string for string in strings):
        raise InputError(f"stop must be one or more strings that are not empty, not {stop!r:.200}.")
    if len(strings) > MOST_STOPS or any(len(string) > LONGEST_STOP for string in strings):
        raise InputError(f"stop takes up to {MOST_STOPS} strings, of up to {LONGEST_STOP} characters each.")
    return list(strings)


class StopStrings:
    def __init__(self, stops: Sequence[str], specials: Mapping[int, str]) -> None:
        """A special token's text in a stop string also matches the character that stands for it in `specials`."""
        variants = list(stops)
        for character, text in specials.items() if stops else ():
            variants = [variant.replace(text, chr(character)) for variant in variants]
        self._stops = sorted({*stops, *variants})
        self.held, self.is_found = "", False

    def release(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return piece
        text, self.held = self.held + piece, ""
        if matches := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.is_found = True
            return text[: min(matches)]
        safe = next((start for start in range(len(text)) if self._starts_a_stop(text[start:])), len(text))
        self.held = text[safe:]
        return text[:safe]

    def give_up(self) -> str:
        """Releases what is held back."""
        text, self.held = self.held, ""
        return text

    def _starts_a_stop(self, text: str) -> bool:
        place = bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)
