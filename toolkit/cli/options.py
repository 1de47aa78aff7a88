"""Arguments and options that several commands take."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from edgekit.errors import InputError
from edgekit.runtimes.backends import BACKENDS
from edgekit.runtimes.drafters import DRAFTERS

DEVICE_HELP = "Such as orin-nano-8gb or agx-orin-64gb:30w; a file from `edgekit profile -o`; or `here`."

ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A bundle, or a hub id or checkpoint folder to export once and cache.")
]
Revision = Annotated[str | None, Option(help="A hub model's branch, tag or commit. Any hub id also takes @REVISION.")]
Backend = Annotated[str, Option(help=f"auto, {', '.join(BACKENDS)}.")]
Draft = Annotated[
    str,
    Option(help=f"auto, none, {', '.join(DRAFTERS)}, or the bundle's, with commas. Never changes the text."),
]
Context = Annotated[int | None, Option(help="Tokens of prompt and output. Default: 4096, or the bundle's own.")]
Threads = Annotated[int | None, Option(help="Default: the physical cores that this process may use.")]
Gpu = Annotated[int | None, Option(help="Run on this GPU, counted from 0, and never on the CPU. Default: the first.")]
MemoryLimit = Annotated[str | None, Option(metavar="SIZE", help="Refuse to load a model that needs more, such as 4GB.")]
Kv = Annotated[
    str | None,
    Option(help="int8 or int4: a smaller cache, faster in long contexts. It can change the text. Default: fp16."),
]
TrustEngines = Annotated[
    bool,
    Option("--trust-engines", help="Load the TensorRT engines inside the bundle. They are native code."),
]
SourceAdapter = Annotated[
    str | None, Option("--adapter", metavar="FOLDER", help="The adapter that export merged into that model.")
]
Prefixes = Annotated[list[Path] | None, Option(metavar="FILE", help="Load a prefix from --save-prefix. Repeatable.")]
Date = Annotated[str | None, Option(help="Today, for the chat template, such as 2026-01-31. It keeps prefixes valid.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Raw = Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")]
TemplateArgs = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="For the chat template, such as enable_thinking=false.")
]


def parse_template_args(arguments: list[str] | None) -> dict[str, Any]:
    return dict(map(_parse_template_arg, arguments or []))


def _parse_template_arg(argument: str) -> tuple[str, Any]:
    name, equals, value = argument.partition("=")
    if not name or not equals:
        raise InputError(f"--template-arg takes NAME=VALUE, not {argument!r}.")
    try:  # as text, Python's False would count as true
        return name, json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return name, value
