"""Reads prompts from files: one as plain text, or many as JSON Lines in Spec-Bench's format."""

import codecs
import json
from dataclasses import dataclass
from pathlib import Path

from edgekit.errors import InputError

_CONVERSATION = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}
"""Spec-Bench's eight small categories, which it counts as one task."""


@dataclass(frozen=True)
class Question:
    category: str
    text: str


def decode_text(data: bytes, origin: object) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. Line ends become newlines."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise InputError(f"{origin}, line {line}: this is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{origin} holds zero bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_questions(path: Path) -> list[Question]:
    """The first turn of each line."""
    lines = enumerate(read_text(path).split("\n"), 1)
    questions = [_parse(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    if not questions:
        raise InputError(f"{path} holds no prompts.")
    return questions


def _parse(line: str, place: str) -> Question:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: each line must be one JSON object ({error}).") from error
    turns = record.get("turns") if isinstance(record, dict) else None
    if not isinstance(turns, list) or not turns or not isinstance(turns[0], str) or not turns[0]:
        raise InputError(f'{place}: expected an object such as {{"category": "qa", "turns": ["A question"]}}.')
    category = str(record.get("category") or "other")
    return Question("conversation" if category in _CONVERSATION else category, turns[0])
