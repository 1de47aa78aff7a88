import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edgekit import api
from edgekit.cli import options
from edgekit.exporters.export_options import ExportOptions
from edgekit.runtimes.option_checks import format_size


def export(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A hub id or path: a model, GGUF, LoRA or Optimum's ONNX. Or a bundle."),
    ],
    output: Annotated[Path, Option("--output", "-o", help="A new or empty folder.")],
    settings: Annotated[ExportOptions, options.Flags()],
    revision: options.Revision = None,
) -> None:
    """Write a model as a bundle of ONNX graphs."""
    if isinstance(vocabulary := settings["draft_vocab"], str) and vocabulary.isdecimal():
        settings["draft_vocab"] = int(vocabulary)
    folder = api.export(model, output, revision=revision, **settings)
    for name in settings["variants"] or [""]:
        size = sum(path.stat().st_size for path in (folder / name).rglob("*") if path.is_file())
        print(f"Wrote {output / name} ({format_size(size)}).", file=sys.stderr)
