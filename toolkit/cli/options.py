"""Arguments and options that several commands take."""

from typing import Annotated

from typer import Argument, Option

from edgekit.runtimes.backends import BACKENDS
from edgekit.runtimes.drafters import DRAFTERS

ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A bundle, or a hub id or checkpoint folder to export once and cache.")
]
Backend = Annotated[str, Option(help=f"auto, {', '.join(BACKENDS)}.")]
Draft = Annotated[str, Option(help=f"auto, none, {', '.join(DRAFTERS)}. Affects speed, never the text.")]
Context = Annotated[int | None, Option(help="Tokens of prompt and output. Default: 4096, or the model's if less.")]
Threads = Annotated[int | None, Option(help="Default: the physical cores that this process may use.")]
MemoryLimit = Annotated[str | None, Option(metavar="SIZE", help="Refuse to load a model that needs more, such as 4GB.")]
Temperature = Annotated[float, Option(help="0 always takes the likeliest token.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
