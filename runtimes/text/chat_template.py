"""Renders a chat template in a sandbox, with the names that transformers gives templates."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from edgekit.errors import InputError


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], date: datetime | None = None) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: (date or datetime.now()).strftime(form),
        }
        self._defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **special_tokens}
        try:
            self._template = environment.from_string(source)
            self.takes_tools = any(name.name == "tools" for name in environment.parse(source).find_all(nodes.Name))
        except (TemplateError, RecursionError) as error:
            raise InputError(f"The model's chat template is not valid: {error}. Use a raw prompt.") from error

    def render(self, messages: list[Mapping[str, Any]], arguments: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._defaults, **arguments, "messages": messages})
        except Exception as error:  # a template can fail as any expression can
            raise InputError(f"The model's chat template cannot render these messages: {error}") from error


class _GenerationTag(Extension):
    """Marks the assistant's text for trainers, and changes nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
