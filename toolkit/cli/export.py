"""edgekit export"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edgekit import api
from edgekit.runtimes.checks import format_size


def export(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A Hugging Face model id, a checkpoint folder, or a bundle to add to.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="A new or empty folder.")],
    quant: Annotated[str | None, Option(help="int4 (the default), int8, fp16 or fp32.")] = None,
    group_size: Annotated[int | None, Option(help="Weights that share a scale: 32, 64 or 128.")] = None,
    head_quant: Annotated[
        str | None, Option(help="The LM head's precision. Default: int8, or --quant if higher.")
    ] = None,
    draft: Annotated[
        list[str] | None, Option(metavar="SOURCE", help="A draft head or a smaller model, or `swift`. Repeatable.")
    ] = None,
    draft_vocab: Annotated[str | None, Option(metavar="N|auto", help="Trim the drafters' heads to N tokens.")] = None,
    draft_corpus: Annotated[Path | None, Option(help="Text like the model's answers, for the suffix drafter.")] = None,
    vocab_from: Annotated[
        Path | None, Option(help="Keep only this text's tokens in the model. Changes its text.")
    ] = None,
    format: Annotated[str | None, Option(help="onnx (the default), or tensorrt to add its graphs.")] = None,
    context: Annotated[int | None, Option(help="Tokens in the cache of TensorRT's graphs. Default: 4096.")] = None,
    engines: Annotated[bool, Option("--engines", help="Also build them with TensorRT-RTX. Needs no GPU.")] = False,
    warm_seconds: Annotated[float, Option(help="Time for each measurement for the drafters.")] = api.WARM_SECONDS,
) -> None:
    """Write a model as a bundle of ONNX graphs."""
    folder = api.export(
        model,
        output,
        quant=quant,
        group_size=group_size,
        head_quant=head_quant,
        draft=draft,
        draft_vocab=int(draft_vocab) if draft_vocab and draft_vocab.isdecimal() else draft_vocab,
        draft_corpus=draft_corpus,
        vocab_from=vocab_from,
        format=format,
        context=context,
        engines=engines,
        warm_seconds=warm_seconds,
    )
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"Wrote {output} ({format_size(size)}).", file=sys.stderr)
