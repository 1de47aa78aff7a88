"""edgekit train"""

from pathlib import Path
from typing import Annotated

from typer import Option

from edgekit import api
from edgekit.cli import options


def train(
    model: options.ModelName,
    output: Annotated[Path, Option("--output", "-o", help="A new or empty folder, or one whose run was cut short.")],
    method: Annotated[
        str | None, Option(help="eagle3 (the default), medusa, hydra, hydra++, draft-model, or recover.")
    ] = None,
    init: Annotated[str | None, Option(metavar="SOURCE", help="Start from this head, or this smaller model.")] = None,
    source: Annotated[
        str | None, Option(help="For recover: the original model. Default: the one that the bundle records.")
    ] = None,
    adapter: options.SourceAdapter = None,
    minutes: Annotated[float, Option(help="Time for training.")] = api.TRAINING_MINUTES,
    data_minutes: Annotated[
        float | None,
        Option(help="Time for the model to write its text. Default: half as long, or a quarter for recover."),
    ] = None,
    prompts: Annotated[Path | None, Option(help="Questions for it to answer. Default: it asks its own.")] = None,
    samples: Annotated[Path | None, Option(help="Keep the text in this folder, and use what is already there.")] = None,
    draft_vocab: Annotated[int, Option(help="The commonest tokens that a new head learns.")] = api.DRAFT_VOCABULARY,
    threads: options.Threads = None,
) -> None:
    """Train a drafter on the model's own text, or heal a pruned or quantized bundle."""
    api.train(
        model,
        output,
        method=method,
        init=init,
        source=source,
        adapter=adapter,
        minutes=minutes,
        data_minutes=data_minutes,
        prompts=prompts,
        samples=samples,
        draft_vocab=draft_vocab,
        threads=threads,
    )
