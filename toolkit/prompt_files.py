"""Prompts, questions and long texts, from the records of a file."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgekit.errors import InputError
from edgekit.records import PROMPT_KEYS, Record, RecordFile, field_name

_CONVERSATION = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}
"""Spec-Bench's eight small categories, which it counts as one task."""
_REFERENCE_KEYS = ("reference", "output", "response", "completion")
_TURN_KEYS = PROMPT_KEYS[:3]
_LABELS = {"role", "from", "type", "id", "question_id", "category"}
_PIECE, _LONGEST_PIECE = 1 << 14, 1 << 20


@dataclass(frozen=True)
class Question:
    category: str
    text: str
    answer: str = ""
    reference: str = ""
    """A model answer, with its working."""


def read_questions(path: Path) -> list[Question]:
    """A question for each record of the file, from the user's first turn."""
    questions = [_question(record) for record in RecordFile(path) if not record.is_plain or record.value.strip()]
    if not questions:
        raise InputError(f"{path} holds no prompts.")
    return questions


def read_prompts(path: Path) -> list[str]:
    return [question.text for question in read_questions(path)]


class LongText:
    """Plain text, or all the strings of records of any shape, but for labels such as roles."""

    def __init__(self, path: Path) -> None:
        self._records = RecordFile(path, is_corpus=True)
        if not any(piece.strip() for piece in self.pieces()):
            raise InputError(f"{path} holds no text.")

    def records(self) -> Iterator[tuple[int, str]]:
        """Each record's number and text. A long record comes in several parts."""
        for number, (_, value, is_plain) in enumerate(self._records):
            text = value if is_plain else "".join(f"{string}\n" for string in _strings_in(value))
            for start in range(0, len(text), _LONGEST_PIECE):
                part = text[start : start + _LONGEST_PIECE]
                yield number, part.encode(errors="replace").decode()  # JSON can spell half a surrogate pair

    def pieces(self) -> Iterator[str]:
        """The same text, with short records joined."""
        waiting = ""
        for _, text in self.records():
            if len(waiting := waiting + text) >= _PIECE:
                yield waiting
                waiting = ""
        yield waiting


def _strings_in(value: object) -> Iterator[str]:
    waiting = [value]
    while waiting:
        match waiting.pop():
            case str(text) if text:
                yield text
            case dict(fields):
                waiting += [item for key, item in reversed(fields.items()) if field_name(key) not in _LABELS]
            case list(items):
                waiting += reversed(items)


def _question(record: Record) -> Question:
    place, value, is_plain = record
    if not isinstance(value, dict):
        value = {"prompt": value.removesuffix("\n") if is_plain else value}
    fields = {field_name(key): item for key, item in value.items()}
    key = next((key for key in PROMPT_KEYS if key in fields), None)
    items = fields[key] if key else ""
    if key not in _TURN_KEYS and isinstance(items, list) and len(items) > 1 and isinstance(items[0], str):
        raise InputError(f"{place}: its {key} is a list. Make each prompt a record of its own.")
    if not (text := _first_turn(items)).strip():
        example = '{"prompt": "A question"}, or its turns, messages or conversations'
        raise InputError(f"{place}: " + (f"its {key} holds no text from a user." if key else f"expected {example}."))
    if key == "instruction" and (given := _first_value(fields.get("input") or fields.get("context"))):
        text += f"\n\n{given}"
    category = _first_value(fields.get("category")).strip().lower() or "other"
    reference = next(filter(None, (_first_value(fields.get(name)) for name in _REFERENCE_KEYS)), "")
    answer = _first_value(fields.get("answer"))
    return Question("conversation" if category in _CONVERSATION else category, text, answer, reference)


def _first_turn(value: Any) -> str:
    """The user's first turn in a string, a list of strings, or messages in OpenAI's or ShareGPT's form."""
    for turn in value if isinstance(value, list) else [value]:
        match turn:
            case str(text) | {"role": "user", "content": str(text)} | {"from": "human" | "user", "value": str(text)}:
                return text
            case {"role": "user", "content": list(parts)}:
                return "".join(_first_value(part.get("text")) for part in parts if isinstance(part, dict))
    return ""


def _first_value(value: object) -> str:
    first = value[0] if isinstance(value, list) and value else value
    return str(first) if isinstance(first, str | int | float) else ""
