"""A program that renders chat templates, with the names that transformers gives them: a line of JSON in, and one out.

Jinja's sandbox keeps a template from files and code. Only a process of its own can bound its time and memory too.
"""

import functools
import json
import resource
import signal
import sys
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationTag(Extension):
    """The `{% generation %}` tag, which marks the assistant's text for trainers and changes nothing."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


@functools.lru_cache(8)
def _compile(source: str) -> Template:
    extensions = [loopcontrols, _GenerationTag]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    return environment.from_string(source)


def _answer(source: str, names: dict[str, Any] | None, date: str | None, longest: int) -> str:
    template = _compile(source)
    if names is None:
        return ""
    now = datetime.fromisoformat(date) if date else datetime.now()
    text = template.render({"strftime_now": now.strftime} | names)
    if len(text) > longest:
        raise OverflowError(f"it writes more than {longest} characters")
    return text


def serve(seconds: float, most_bytes: int) -> None:
    # The limit is on top of what is mapped already, which is a great deal under some allocators.
    limit = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize() + most_bytes
    allowed = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (limit if allowed < 0 else min(limit, allowed), allowed))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a server that drains still needs it. It ends with its input
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # CPU time, so a busy machine refuses nothing
        try:
            reply: dict[str, Any] = {"result": _answer(*json.loads(line))}
        except Exception as error:  # a template can fail as any expression can
            is_large = isinstance(error, MemoryError | OverflowError)
            reply = {"limit" if is_large else "error": str(error) or f"it needs over {most_bytes >> 20} MiB"}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]), int(sys.argv[2]))
