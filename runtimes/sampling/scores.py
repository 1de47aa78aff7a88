"""What a backend returns for each row of logits, and what it needs to sample from them itself."""

from array import array
from typing import NamedTuple, Protocol

import numpy as np

from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.sampling.params import SamplingParams

CANDIDATES = 8


class Draw(NamedTuple):
    """A request to sample the token after each selected row on the device. A backend that cannot do so ignores it."""

    settings: SamplingParams
    known: int
    """The text's length. Rows from this position on are drafts, which penalties count for their descendants."""
    seen: "array[int] | None"
    """With penalties: each token of the text, followed by how often it was generated."""


class LogitBuffer(Protocol):
    def __getitem__(self, rows: slice, /) -> Array: ...


class Scores(NamedTuple):
    """The logits of a segment's selected rows, with each row's top tokens."""

    candidates: list[list[int]]
    """Each row's CANDIDATES best tokens, the lowest id first among equals."""
    probs: list[list[float]]
    """Their probabilities, which are NaN if the row's logits are not finite."""
    buffer: LogitBuffer
    first_row: int = 0
    chosen: list[int] | None = None
    """Each row's token, if the backend has sampled it."""

    def logits_of(self, row: int) -> Array:
        logits: Array = self.buffer[self.first_row + row : self.first_row + row + 1][0]
        return logits

    @property
    def logits(self) -> Array:
        """[rows, vocabulary], valid until the next run. On a GPU they are copied when asked for."""
        return self.buffer[self.first_row : self.first_row + len(self.candidates)]


def rank(logits: Array) -> Scores:
    """Finds each row's top tokens in NumPy, as the native kernels do."""
    candidates, probs = [], []
    for row in logits:
        with np.errstate(invalid="ignore"):
            weights = np.exp(row - row.max())
        least = np.partition(row, -CANDIDATES)[-CANDIDATES] if len(row) > CANDIDATES else -np.inf
        best = np.flatnonzero(~(row < least))  # NaN stays in
        best = best[np.argsort(-row[best], kind="stable")[:CANDIDATES]]
        candidates.append(best.tolist())
        probs.append((weights[best] / weights.sum()).tolist())
    return Scores(candidates, probs, logits)
