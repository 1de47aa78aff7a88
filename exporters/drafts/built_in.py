"""The drafter that a checkpoint holds beside its model. An export takes it unasked, and so never fails over it."""

import logging

from edgekit.errors import CheckpointError
from edgekit.exporters.drafts.mtp import LAYER_COUNT, has_mtp
from edgekit.exporters.drafts.readers import DraftSource
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.quantization.precision import check_range
from edgekit.exporters.sources.checkpoint import Checkpoint
from edgekit.exporters.sources.hub import Source
from edgekit.exporters.sources.wrappers import read_text_config

_ROWS_AT_ONCE = 1024

log = logging.getLogger("edgekit")


def claims_built_in(source: Source) -> bool:
    """Whether its tensors or its config have an MTP layer. A fine-tune that transformers saved keeps only the claim."""
    return bool(read_text_config(source).values.get(LAYER_COUNT)) or has_mtp(Checkpoint(source))


def usable_built_in(source: Source, target: Target, checks_values: bool = True) -> DraftSource | None:
    """The MTP layer among the source's tensors. One that cannot be used is left out, with a warning."""
    if not claims_built_in(source):
        return None
    try:
        if not has_mtp(Checkpoint(source)):
            raise CheckpointError("Its config.json counts one, but it has no mtp.* tensors.")
        found = DraftSource(source, prefers_mtp=True)
        weights = found.read(found.method, target, None).weights
        for name, weight in weights.items() if checks_values else ():
            for rows in weight.blocks(_ROWS_AT_ONCE):  # or bad values would show only as the bundle is written
                check_range(name, rows)
    except CheckpointError as error:
        log.warning("The MTP layer of %s is left out. %s", source.name, error.__cause__ or error)
        return None
    return found
