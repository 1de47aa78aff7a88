"""transformers' `response_template`: the regions of an answer, each between two markers."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import regex

from edgekit.runtimes.text import region_values

Kind: TypeAlias = Literal["reasoning", "content", "calls", "other"]
_KINDS: dict[str, Kind] = {"content": "content", "tool_calls": "calls"}
_KINDS |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "reasoning")
_Literal: TypeAlias = Annotated[str, msgspec.Meta(min_length=1, max_length=1000)]
_Pattern: TypeAlias = Annotated[str, msgspec.Meta(max_length=1000)]


class _Field(msgspec.Struct):
    open: _Literal | list[_Literal] = []
    open_pattern: _Pattern | None = None
    close: _Literal | list[_Literal] = []
    close_pattern: _Pattern | None = None
    content: str = "text"
    content_args: dict[str, Any] = {}
    transform: Any = None
    transform_each: bool = False


class _Template(msgspec.Struct):
    fields: Annotated[dict[str, dict[str, Any]], msgspec.Meta(min_length=1, max_length=32)]
    version: Literal[1] = 1
    start_anchor: _Literal | list[_Literal] = []
    start_anchor_pattern: _Pattern | None = None


@dataclass(frozen=True)
class Marker:
    pattern: regex.Pattern[str]
    settled: regex.Pattern[str]
    """The same, for text that is still growing: it matches only where more text could not change the match."""
    literals: tuple[str, ...]

    @classmethod
    def of(cls, literals: str | list[str], pattern: str | None) -> "Marker | None":
        texts = (literals,) if isinstance(literals, str) else tuple(literals)
        if texts:
            pattern = "|".join(map(regex.escape, sorted(texts, key=len, reverse=True)))
        if pattern is None:
            return None
        may_grow = not texts or any(text != other and text.startswith(other) for text in texts for other in texts)
        settled = rf"(?>{pattern})(?=\n*[^\n])" if may_grow else pattern  # `$` also matches before a last newline
        try:
            return cls(regex.compile(pattern, regex.DOTALL), regex.compile(settled, regex.DOTALL), texts)
        except regex.error as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from error


class Region:
    def __init__(self, kind: Kind, field: Mapping[str, Any]) -> None:
        self.kind, self.is_first = kind, False
        self._field = checked = msgspec.convert(field, _Field)
        if checked.content not in region_values.PARSERS:
            raise ValueError(f"its content parser {checked.content!r} is unknown")
        self.parser = checked.content
        self.opener = Marker.of(checked.open, checked.open_pattern)
        self.closer = Marker.of(checked.close, checked.close_pattern)
        self.is_typed = checked.content in ("json", "python-call-list") or "value_parser_by" in checked.content_args
        """Whether its syntax tells a string from a number. Otherwise only the tool's schema does."""

    def only_first(self) -> "Region":
        """The same, opening only before any content."""
        region = copy.copy(self)
        region.is_first = True
        return region

    def read(self, body: str, captures: Mapping[str, str]) -> Any:
        field = self._field
        value = region_values.read(body, field.content, field.content_args)
        if field.transform is None:
            return value
        if field.transform_each:
            return [region_values.transformed(field.transform, {**captures, **each}) for each in value]
        return region_values.transformed(field.transform, {**captures, "content": value})


class ResponseTemplate:
    def __init__(self, description: object) -> None:
        """Raises ValueError if it is not valid."""
        template = msgspec.convert(description, _Template)
        self.regions = [Region(_KINDS.get(name, "other"), field) for name, field in template.fields.items()]
        self._anchor = Marker.of(template.start_anchor, template.start_anchor_pattern)

    def begun_answer(self, prompt: str) -> str:
        """What the prompt holds of the answer, such as the opening of its reasoning."""
        anchors = self._anchor.pattern.finditer(prompt, timeout=region_values.MOST_SECONDS) if self._anchor else ()
        return prompt[max((anchor.end() for anchor in anchors), default=len(prompt)) :]

    def literals(self, kind: Kind) -> tuple[str, str]:
        """How a region of this kind opens and closes. Each is empty unless the template spells it out."""
        markers = next(((x.opener, x.closer) for x in self.regions if x.kind == kind), (None, None))
        opening, closing = (marker.literals[0] if marker and marker.literals else "" for marker in markers)
        return opening, closing
