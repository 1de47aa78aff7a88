"""An answer's log probabilities, in OpenAI's two shapes. Their tokens and bytes spell the answer."""

import codecs
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

from edgekit.runtimes.decoding.result import Result
from edgekit.runtimes.text.token_bytes import TokenBytes

_LEAST = -9999.0  # JSON has no infinity


class _Token(NamedTuple):
    id: int
    data: bytes
    """Without what lies outside the answer, such as a stripped space or the start of a stop string."""
    text: str
    """The characters that it completes."""
    logprobs: dict[int, float]


class Logprobs:
    """The long lists are iterators, which `Output` encodes as it sends them."""

    def __init__(self, result: Result, answer: str, alternatives: int, token_bytes: TokenBytes) -> None:
        self._answer, self._alternatives, self._token_bytes = answer, alternatives, token_bytes
        self._tokens = list(self._within_answer(result))

    def for_chat(self) -> dict[str, Any]:
        entries = (self._entry(token, token.id) | {"top_logprobs": self._best(token)} for token in self._tokens)
        return {"content": entries, "refusal": None}

    def for_completion(self) -> dict[str, Any]:
        starts = itertools.accumulate((len(token.text) for token in self._tokens), initial=0)
        return {
            "tokens": (token.text for token in self._tokens),
            "token_logprobs": (token.logprobs[token.id] for token in self._tokens),
            # Reversed, so that of two tokens with one text the likelier stays.
            "top_logprobs": ({x["token"]: x["logprob"] for x in self._best(token)[::-1]} for token in self._tokens),
            "text_offset": (min(start, len(self._answer)) for start in itertools.islice(starts, len(self._tokens))),
        }

    def _best(self, token: _Token) -> list[dict[str, Any]]:
        return [self._entry(token, other) for other in itertools.islice(token.logprobs, self._alternatives)]

    def _entry(self, chosen: _Token, token: int) -> dict[str, Any]:
        data = chosen.data if token == chosen.id else self._token_bytes[token]
        text = chosen.text if token == chosen.id else data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(chosen.logprobs[token], _LEAST), "bytes": list(data)}

    def _within_answer(self, result: Result) -> Iterator[_Token]:
        pieces = [b"" if token in self._token_bytes.special else self._token_bytes[token] for token in result.token_ids]
        spelled, decoder = b"".join(pieces), codecs.getincrementaldecoder("utf-8")("replace")
        is_in_answer = bytearray(len(spelled))
        stretches = list(_find(self._answer, spelled, result.reasoning * (self._answer != result.text)))
        for start, end in stretches:
            is_in_answer[start:end] = b"\1" * (end - start)
        spans = itertools.pairwise(itertools.accumulate(map(len, pieces), initial=0))
        for token, logprobs, (left, right) in zip(result.token_ids, result.logprobs, spans, strict=True):
            if data := bytes(itertools.compress(spelled[left:right], is_in_answer[left:right])):
                yield _Token(token, data, decoder.decode(data, final=right >= stretches[-1][1]), logprobs)


def _find(answer: str, spelled: bytes, reasoning: str) -> Iterator[tuple[int, int]]:
    """Where the answer is in the bytes: after any reasoning, and in several stretches if calls come between."""
    text = spelled.decode(errors="replace")

    def after(characters: int) -> int:
        """Searched for, since a U+FFFD stands for one to three bytes."""
        sizes = range(1, len(spelled) + 1)
        return bisect_right(sizes, characters, key=lambda size: len(spelled[:size].decode(errors="replace")))

    def lacks(length: int) -> bool:
        return text.find(answer[: length + 1], place) < 0

    place = text.find(reasoning) + len(reasoning) if reasoning in text else 0
    while length := bisect_left(range(len(answer)), True, key=lacks):
        is_last = length == len(answer) and place > 0 and text.rstrip().endswith(answer.rstrip())
        start = (text.rfind if is_last else text.find)(answer[:length], place)  # a marker or a call may quote it
        answer, place = answer[length:], start + length
        yield after(start), after(place)
