"""Prompts, questions and long texts, from the records of a file."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgekit.chat_records import REPLY_KEYS, first_value, is_chat, read_conversation
from edgekit.errors import InputError
from edgekit.records import Record, RecordFile, field_name
from edgekit.runtimes.text.conversations import Conversation

_CONVERSATION = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}
"""Spec-Bench's eight small categories, which it counts as one task."""
_LABELS = {"role", "from", "type", "id", "question_id", "category"}
_PIECE, _LONGEST_PIECE = 1 << 14, 1 << 20


@dataclass(frozen=True)
class Question(Conversation):
    category: str = "other"
    answer: str = ""
    reference: str = ""
    """A model answer, with its working."""
    place: str = field(default="", compare=False)
    """Its file and line."""


def read_questions(path: Path, system: str | None = None) -> list[Question]:
    """A question for each record of the file. `system` serves those that have no system message."""
    records = (record for record in RecordFile(path) if not record.is_plain or record.value.strip())
    if not (questions := [_question(record).with_system(system) for record in records]):
        raise InputError(f"{path} holds no prompts.")
    return questions


class LongText:
    """Plain text, or all the strings of records of any shape, but for labels such as roles."""

    def __init__(self, path: Path, system: str | None = None) -> None:
        self._records, self._system = RecordFile(path, is_corpus=True), system
        if not any(piece.strip() for piece in self.pieces()):
            raise InputError(f"{path} holds no text.")

    def records(self) -> Iterator[tuple[int, str]]:
        """Each record's number and text. A long record comes in several parts."""
        for number, record in enumerate(self._records):
            yield from ((number, part) for part in _parts(record))

    def pieces(self) -> Iterator[str]:
        """The same text, with short records joined."""
        return _joined(text for _, text in self.records())

    def chats_and_pieces(self, has_template: bool = True) -> Iterator[Conversation | str]:
        """The records that are chats, if there is a chat template to render them, and the others' text."""
        for are_chats, records in itertools.groupby(self._records, lambda x: has_template and is_chat(_fields(x))):
            if are_chats:
                yield from (_question(record).with_system(self._system) for record in records)
            else:
                yield from _joined(part for record in records for part in _parts(record))


def _parts(record: Record) -> Iterator[str]:
    text = record.value if record.is_plain else "".join(f"{string}\n" for string in _strings_in(record.value))
    for start in range(0, len(text), _LONGEST_PIECE):
        yield text[start : start + _LONGEST_PIECE].encode(errors="replace").decode()  # JSON can spell half a pair


def _joined(texts: Iterator[str]) -> Iterator[str]:
    waiting = ""
    for text in texts:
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


def _fields(record: Record) -> dict[str, Any]:
    if isinstance(record.value, dict):
        return {field_name(key): item for key, item in record.value.items()}
    return {"prompt": record.value.removesuffix("\n") if record.is_plain else record.value}


def _question(record: Record) -> Question:
    fields = _fields(record)
    try:
        conversation = read_conversation(fields)
    except InputError as error:
        raise InputError(f"{record.place}: {error}") from error
    category = first_value(fields.get("category")).strip().lower() or "other"
    return Question(
        **vars(conversation),
        category="conversation" if category in _CONVERSATION else category,
        answer=first_value(fields.get("answer")),
        reference=next(filter(None, (first_value(fields.get(name)) for name in ("reference", *REPLY_KEYS))), ""),
        place=record.place,
    )
