"""The ways in which models write a call's arguments: JSON, Python, Gemma's dialect, and tags."""

import json
import re
from dataclasses import dataclass
from typing import Any

SLOT = re.compile(r"\$(name|id|arguments|key|value)")
"""In a spelling, what is filled in. Its spaces and newlines are optional, and `~` marks where a model may indent."""


@dataclass(frozen=True)
class Notation:
    brackets: tuple[str, str]
    members: tuple[str, ...]
    """The spellings of a key with its value. Here and in `quotes`, edgekit writes the first."""
    separator: str
    quotes: tuple[str, ...]
    """What goes round a string. The empty one leaves it bare. Only within " and ' are characters escaped."""
    inner: "Notation | None" = None
    """For the objects and lists within the arguments, if they differ."""

    def write_arguments(self, arguments: dict[str, Any]) -> str:
        members = (fill(self.members[0], key=self.write_key(k), value=self.write(v)) for k, v in arguments.items())
        return fill(self.brackets[0]) + fill(self.separator).join(members) + fill(self.brackets[1])

    def write_key(self, key: str) -> str:
        return _escaped(key, '"') if self.members[0].startswith('"') else key

    def write(self, value: object, quote: str | None = None) -> str:
        inner, quote = self.inner or self, self.quotes[0] if quote is None else quote
        if isinstance(value, dict):
            return inner.write_arguments(value)
        if isinstance(value, list):
            return f"[{fill(inner.separator).join(map(inner.write, value))}]"
        if isinstance(value, str):
            return quote + _escaped(value, quote) + quote
        return repr(value) if "'" in self.quotes else json.dumps(value)


JSON = Notation(("{~", "~}"), ('"$key": $value',), ", ~", ('"',))
GEMMA = Notation(("{", "}"), ("$key:$value",), ",~", ('<|"|>',))
_PYTHON_VALUES = Notation(("{~", "~}"), ('"$key": $value', "'$key': $value"), ", ~", ('"', "'"))
PYTHON = Notation(("(~", "~)"), ("$key=$value",), ", ~", ('"', "'"), _PYTHON_VALUES)


def tags(member: str) -> Notation:
    return Notation(("", ""), (member,), "", ("",), JSON)


def fill(spelling: str, **slots: str) -> str:
    return SLOT.sub(lambda slot: slots[slot[1]], spelling.replace("~", ""))


def _escaped(text: str, quote: str) -> str:
    if quote not in ('"', "'"):
        return text
    text = json.dumps(text, ensure_ascii=False)[1:-1]
    return text if quote == '"' else text.replace('\\"', '"').replace("'", "\\'")
