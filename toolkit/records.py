"""The records of a file in JSON, JSON Lines, CSV or plain text, as people save them."""

import csv
import io
import itertools
import json
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from edgekit.errors import InputError
from edgekit.runtimes.text.encodings import encoding_of

PROMPT_KEYS = ("turns", "messages", "conversations", "prompt", "question", "instruction", "text", "input", "content")
LONGEST_LINE, LARGEST_DOCUMENT = 1 << 24, 1 << 28
"""Limits in characters. Only a JSON document is ever held whole."""
_SEPARATORS = ",;\t|"
_BY_LINES = (".jsonl", ".ndjson")
_JSON = (".json", *_BY_LINES)
_HEADER_LINES = 20
_FENCE = re.compile(r"\s*(```+|~~~+) ?[\w+-]*\s*")
_TABLE_RULE = re.compile(r"(?=.*---)[-:|+\s]+")
_FIGURE = re.compile(r"=[A-Z]+\(.*|[-$€£(]*\d[\d.,:' ]*[%€)]*")
_TOTAL = re.compile(
    r"((grand |sub-?)?total[es]?|sum|average|mean|count|summe|gesamt|ergebnis|totaal|suma|итого|合计|总计|合計) ?:?"
    r"|total( \w+)?: \d+( \w+)?|total \d+|\(\d+ rows?\)",
    re.IGNORECASE,
)
_STRAY_BYTES = re.compile("[\0\udc80-\udcff]")


class Record(NamedTuple):
    place: str
    value: Any
    """A line of plain text is a string, with its newline, and a row of a table is a dictionary."""
    is_plain: bool = False


class RecordFile:
    """A file's records. It can be iterated many times, since a pipe is first copied to a temporary file."""

    def __init__(self, path: Path, is_corpus: bool = False) -> None:
        """In a corpus any line counts as text, even among lines of JSON, unless the suffix is JSON's."""
        self.path, self._is_corpus = path, is_corpus
        try:
            self._file: io.BufferedIOBase = path.open("rb")
            if not self._file.seekable():
                with self._file as pipe:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115  (closed with this object)
                    shutil.copyfileobj(pipe, self._file)
                    self._file.flush()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        weakref.finalize(self, self._file.close)
        self._fences = self._enclosing_fences()

    def __iter__(self) -> Iterator[Record]:
        """Yields the records. Their form is recognised by the suffix, or else by how the file starts."""
        suffix = self.path.suffix.lower()
        if suffix in (".csv", ".tsv"):
            return self._rows()
        start = "".join(itertools.islice(filter(str.strip, self._lines()), 2))
        first, _, second = start.partition("\n")
        if first.startswith("{\\rtf"):
            raise InputError(f"{self._place(1)}: this is rich text. Save it as plain text.")
        if suffix not in _JSON and not re.match(r'\s*(\{\s*"|\[\s*[{"])', start):
            return self._rows() if not self._is_corpus and _is_only_header(first) else self._plain_lines()
        if self._is_corpus and suffix not in _JSON and _is_json(first) and second:
            return self._json_lines(is_log=True)
        is_by_lines = (second and _is_json(first)) or (suffix in _BY_LINES and first.lstrip()[:1] != "[")
        return self._json_lines() if is_by_lines or not start else self._document()

    def _place(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def _enclosing_fences(self) -> list[int]:
        """The first line and the last, if the file is one block of code copied from a chat."""
        fences: list[int] = []
        for number, line in enumerate(self._saved_lines(), 1):
            if _FENCE.fullmatch(line):
                fences.append(number)
            elif line.strip() and len(fences) != 1:
                return []
        return fences if len(fences) == 2 else []

    def _lines(self) -> Iterator[str]:
        return ("\n" if number in self._fences else line for number, line in enumerate(self._saved_lines(), 1))

    def _saved_lines(self) -> Iterator[str]:
        descriptor = self._file.fileno()
        try:
            os.lseek(descriptor, 0, os.SEEK_SET)
            encoding = encoding_of(os.pread(descriptor, 3, 0))
            with open(descriptor, encoding=encoding, errors="surrogateescape", closefd=False) as text:
                for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1):
                    if _STRAY_BYTES.search(line):
                        raise InputError(f"{self._place(number)}: this is not UTF-8 text. Save it as UTF-8.")
                    yield line.removeprefix("\ufeff")  # a byte-order mark, which joined files have on later lines too
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        except UnicodeError as error:
            raise InputError(f"{self.path} is not valid UTF-16. Save it as UTF-8.") from error

    def _plain_lines(self) -> Iterator[Record]:
        for number, line in enumerate(self._lines(), 1):
            if not self._is_corpus:
                _check_row(self._place(number), line.split("\t"), columns=0)
            yield Record(self._place(number), line, True)

    def _json_lines(self, is_log: bool = False) -> Iterator[Record]:
        for number, line in enumerate(self._lines(), 1):
            if line.strip():
                is_plain = is_log and not (line.lstrip().startswith(("{", "[")) and _is_json(line))
                yield Record(self._place(number), line if is_plain else self._parse(line.rstrip(), number), is_plain)

    def _document(self) -> Iterator[Record]:
        """The records of one JSON value: a list, an object that holds one list, or a single record."""
        if os.fstat(self._file.fileno()).st_size > LARGEST_DOCUMENT:
            raise InputError(f"{self.path} is one JSON value of over {LARGEST_DOCUMENT >> 20} MiB. Use JSON Lines.")
        value = self._parse("".join(self._lines()), 1)
        if isinstance(value, dict) and not any(field_name(key) in PROMPT_KEYS for key in value):
            lists = [each for each in value.values() if isinstance(each, list)]
            value = lists[0] if len(lists) == 1 else value
        if not isinstance(value, list) or (value and all(isinstance(x, dict) and "role" in x for x in value)):
            yield Record(self._place(1), value)
        else:
            yield from (Record(f"{self.path}, item {number}", item) for number, item in enumerate(value, 1))

    def _parse(self, text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            place = f"{self._place(first_line + error.lineno - 1)}, column {error.colno}"
            raise InputError(f"{place}: this is not valid JSON ({error.msg}).") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self._place(first_line)}: this JSON is too long or too deep ({error}).") from error

    def _rows(self) -> Iterator[Record]:
        skipped, separator, names = self._header()
        lines, line = itertools.islice(self._lines(), skipped, None), 0
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        try:
            for cells in rows:
                place, line = self._place(skipped + line + 1), rows.line_num
                if any(cell.strip() for cell in cells[len(names) :]):
                    remedy = f"Put quotes around text with {separator!r}."
                    raise InputError(f"{place}: there are more cells than columns. {remedy}")
                is_header = _as_names(cells) == names or _is_rule(cells)  # joined files repeat theirs
                if any(map(str.strip, cells)) and not is_header:
                    if not self._is_corpus:
                        _check_row(place, cells, len(names))
                    yield Record(place, {name: cell.strip() for name, cell in zip(names, cells, strict=False)})
        except csv.Error as error:
            raise InputError(f"{self._place(skipped + line + 1)}: a quote is out of place ({error}).") from error

    def _header(self) -> tuple[int, str, list[str]]:
        """The header's line number, the separator and the column names. A title may come before it."""
        for number, line in enumerate(itertools.islice(self._lines(), _HEADER_LINES), 1):
            if header := _as_header(line, "," if self.path.suffix.lower() == ".csv" else "\t"):
                known = [name for name in header[1] if name in PROMPT_KEYS]
                if len(known) > len(set(known)):
                    raise InputError(f"{self._place(number)}: two columns have the same name. Rename one.")
                return number, *header
        raise InputError(f"{self._place(1)}: no column is named prompt, question, instruction or text. Add a header.")


def field_name(key: str) -> str:
    """A key or a column's name, without what its writer cannot see, or Markdown's emphasis."""
    return key.replace("\u200b", "").strip().strip("*`").lower()


def _as_names(cells: list[str]) -> list[str]:
    """Blank names at the end are no columns, or they would swallow what follows a comma in the text."""
    names = [field_name(cell) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _as_header(line: str, usual_separator: str) -> tuple[str, list[str]] | None:
    """The separator and the names, if one of them is a prompt's."""
    for separator in sorted(usual_separator + _SEPARATORS, key=line.strip().count, reverse=True):
        names = _as_names(next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), []))
        if any(name in PROMPT_KEYS for name in names):
            return separator, names
    return None


def _is_only_header(line: str) -> bool:
    """Whether a line is a header rather than a prompt such as "Question, if I may: why?"."""
    header = _as_header(line, "\t")
    return header is not None and all(re.fullmatch(r"[\w#.-]*( \w+)?", name) for name in header[1])


def _is_rule(cells: list[str]) -> bool:
    return bool(_TABLE_RULE.fullmatch("|".join(cells)))


def _check_row(place: str, cells: list[str], columns: int) -> None:
    """Refuses what a spreadsheet or a chat adds to prompts. It is not skipped, since it might be one."""
    filled = [text for cell in cells if (text := cell.strip().strip("*"))]
    words = [text for text in filled if not _FIGURE.fullmatch(text)]
    if len(words) == 1 and _FENCE.fullmatch(words[0]):
        raise InputError(f"{place}: this is a code fence. Keep only what is inside it, or use JSON for long prompts.")
    if _is_rule(cells):
        raise InputError(f"{place}: this is a rule, not a prompt. Delete it, or start the file with a table's header.")
    if (len(words) == 1 and _TOTAL.fullmatch(words[0])) or (not words and 0 < len(filled) < columns):
        raise InputError(f"{place}: this looks like a total. Delete it, or use JSON if it is a prompt.")


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
