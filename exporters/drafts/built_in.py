"""The drafter that a checkpoint holds beside its model. An export takes it unasked, and so never fails over it."""

import logging

from edgekit.errors import CheckpointError
from edgekit.exporters.drafts.mtp import has_mtp
from edgekit.exporters.drafts.readers import DraftSource
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.quantization.precision import check_range
from edgekit.exporters.sources.checkpoint import Checkpoint
from edgekit.exporters.sources.hub import Source

_ROWS_AT_ONCE = 1024

log = logging.getLogger("edgekit")


def usable_built_in(source: Source, target: Target, checks_values: bool = True) -> DraftSource | None:
    """The MTP layer among the source's tensors. One that cannot be used is left out, with a warning."""
    if not has_mtp(Checkpoint(source)):
        return None
    try:
        found = DraftSource(source, prefers_mtp=True)
        weights = found.read(found.method, target, None).weights
        for name, weight in weights.items() if checks_values else ():
            for rows in weight.blocks(_ROWS_AT_ONCE):  # or bad values would show only as the bundle is written
                check_range(name, rows)
    except CheckpointError as error:
        log.warning("The MTP layer of %s is left out. %s", source.name, error.__cause__ or error)
        return None
    return found
