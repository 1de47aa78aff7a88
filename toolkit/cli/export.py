"""edgekit export"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edgekit import api
from edgekit.runtimes.checks import format_size


def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face model id, or a checkpoint folder.")],
    output: Annotated[Path, Option("--output", "-o", help="A new or empty folder.")],
    quant: Annotated[str, Option(help="int4, int8, fp16 or fp32.")] = "int4",
    group_size: Annotated[int | None, Option(help="Weights that share a scale: 32, 64 or 128.")] = None,
    head_quant: Annotated[
        str | None, Option(help="The LM head's precision. Default: int8, or --quant if higher.")
    ] = None,
    warm_seconds: Annotated[float, Option(help="Time for the drafter's starting table.")] = api.WARM_SECONDS,
) -> None:
    """Write a model as a bundle of ONNX graphs."""
    folder = api.export(
        model, output, quant=quant, group_size=group_size, head_quant=head_quant, warm_seconds=warm_seconds
    )
    print(f"Wrote {output} ({format_size(sum(path.stat().st_size for path in folder.iterdir()))}).", file=sys.stderr)
