"""Reads text from files: one prompt, many prompts, or a log of any length."""

import codecs
import io
import json
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from edgekit.errors import InputError

_CONVERSATION = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}
"""Spec-Bench's eight small categories, which it counts as one task."""
_PIECE = 1 << 14
_LONGEST_LINE = 1 << 20


@dataclass(frozen=True)
class Question:
    category: str
    text: str
    answer: str = ""
    reference: str = ""
    """A model answer, with its working."""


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
    return _questions_in(read_text(path), path)


def _questions_in(text: str, path: Path) -> list[Question]:
    lines = enumerate(text.split("\n"), 1)
    questions = [_parse(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    if not questions:
        raise InputError(f"{path} holds no prompts.")
    return questions


def read_prompts(path: Path) -> list[str]:
    """Spec-Bench's JSON Lines, or plain text with a prompt on each line."""
    text = read_text(path)
    if re.match(r'\s*\{\s*"', text) or not text.strip():
        return [question.text for question in _questions_in(text, path)]
    return [line for line in text.split("\n") if line.strip()]


class LongText:
    """Plain text, or JSON Lines of any shape, of which every string counts. It is never held whole."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file: io.BufferedIOBase = path.open("rb")
            if not self._file.seekable():  # a pipe can be read only once
                with self._file as pipe:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115  (closed with this object)
                    shutil.copyfileobj(pipe, self._file)
                    self._file.flush()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        weakref.finalize(self, self._file.close)
        if not any(piece.strip() for piece in self.pieces()):
            raise InputError(f"{path} holds no text.")

    def pieces(self) -> Iterator[str]:
        waiting = ""
        for line in self._lines():
            try:
                strings = list(_strings_in(json.loads(line))) if line.startswith(("{", "[")) else None
            except (ValueError, RecursionError):
                strings = None
            waiting += line if strings is None else "".join(f"{string}\n" for string in strings)
            if len(waiting) >= _PIECE:
                yield waiting.encode(errors="replace").decode()  # JSON can spell half a surrogate pair
                waiting = ""
        yield waiting.encode(errors="replace").decode()

    def _lines(self) -> Iterator[str]:
        try:
            is_wide = os.pread(self._file.fileno(), 2, 0) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            os.lseek(self._file.fileno(), 0, os.SEEK_SET)
            with open(self._file.fileno(), encoding="utf-16" if is_wide else "utf-8-sig", closefd=False) as text:
                while line := text.readline(_LONGEST_LINE):
                    if "\0" in line:
                        raise UnicodeError
                    yield line
        except OSError as error:
            raise InputError(f"Cannot read {self._path}: {error.strerror}.") from error
        except UnicodeError as error:
            raise InputError(f"{self._path} is not UTF-8 text. Save it as UTF-8.") from error


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)


def _parse(line: str, place: str) -> Question:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: each line must be one JSON object ({error}).") from error
    turns = record.get("turns") if isinstance(record, dict) else None
    if not isinstance(turns, list) or not turns or not isinstance(turns[0], str) or not turns[0]:
        raise InputError(f'{place}: expected an object such as {{"category": "qa", "turns": ["A question"]}}.')
    category = str(record.get("category") or "other")
    answers = (_for_first_turn(record.get(key)) for key in ("answer", "reference"))
    return Question("conversation" if category in _CONVERSATION else category, turns[0], *answers)


def _for_first_turn(value: object) -> str:
    first = value[0] if isinstance(value, list) and value else value
    return str(first) if isinstance(first, str | int | float) else ""
