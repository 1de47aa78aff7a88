"""The two inputs that tell recurrent layers which rows each row follows.

Both number the log's LOG_ROWS rows first, and then the step's rows. In both, row 0 describes the text that the step
leaves in the state, and row 1 + i describes the step's row i.
"""

from collections.abc import Sequence

import numpy as np

from edgekit.runtimes.ir.cache_kinds import LOG_ROWS
from edgekit.runtimes.ir.elements import Array

ANCESTORS = "ancestors"
"""int64 [1 + rows, MOST_TAPS]: a row itself, its parent, and so on. A convolution's tail follows the step's rows."""
LINEAGE = "lineage"
"""float32 [1 + rows, LOG_ROWS + rows]: 1 for a row itself and for each of its ancestors that the state lacks."""
MOST_TAPS = 8


def lineage_inputs(parents: list[int], count: int, pending: Sequence[int] = (), rows: int = 0) -> dict[str, Array]:
    """`parents` is the provisional tree, whose last `count` rows are the step's, padded to `rows`.

    `pending` are the log's rows that were accepted. A chain too long for the log goes into the state at once.
    """
    rows, earlier = max(rows, count), len(parents) - count
    first_tail = LOG_ROWS + rows
    paths = {-1: [*reversed(pending), *range(first_tail, first_tail + MOST_TAPS)][:MOST_TAPS]}
    seen = np.zeros((len(parents) + 1, first_tail), np.float32)  # the last row is the kept text's
    seen[-1, list(pending)] = 1
    for row, parent in enumerate(parents):
        place = row if row < earlier else LOG_ROWS + row - earlier
        paths[row] = [place, *paths[parent][:-1]]
        seen[row] = seen[parent]
        seen[row, place] = 1
    described = [len(parents) - 1 if len(parents) > LOG_ROWS else -1, *range(earlier, len(parents))]
    ancestors = np.pad(np.array([paths[row] for row in described], np.int64), ((0, rows - count), (0, 0)))
    return {ANCESTORS: ancestors, LINEAGE: np.pad(seen[described], ((0, rows - count), (0, 0)))}
