"""The table that token recycling starts from: what the model ranks highest after common tokens, pairs and triples."""

from weakref import WeakKeyDictionary

import numpy as np

from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.manifest import NGRAM_TABLE, RECYCLING_TABLE, damaged
from edgekit.runtimes.drafters.ngrams import unpadded
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.sampling.scores import CANDIDATES

_RELIABLE_COUNTS = (2, 5)

_tables: WeakKeyDictionary[Bundle, "WarmTable"] = WeakKeyDictionary()


class WarmTable:
    def __init__(self, bundle: Bundle) -> None:
        ngrams, counts, *after_ngrams = _read(bundle, NGRAM_TABLE, "ngrams", "counts")
        tokens, *after_tokens = _read(bundle, RECYCLING_TABLE, "tokens")
        self.candidates = np.concatenate([after_ngrams[0], after_tokens[0]]).astype(np.int32)
        self.probs = np.concatenate([after_ngrams[1], after_tokens[1]]).astype(np.float32)
        self.ngram_rows = {hash(ngram): row for row, ngram in enumerate(unpadded(ngrams))}
        self.token_rows = {token: row for row, token in enumerate(tokens.tolist(), len(ngrams))}
        self.reliability = np.digitize(counts.ravel(), _RELIABLE_COUNTS).astype(np.uint8).tobytes()
        """For each n-gram's row: 0, 1 or 2, by how often it was seen."""

    @classmethod
    def of(cls, bundle: Bundle) -> "WarmTable":
        """It is read once, for the drafters of all scopes."""
        if bundle not in _tables:
            _tables[bundle] = cls(bundle)
        return _tables[bundle]


def _read(bundle: Bundle, file: str, *keys: str) -> list[Array]:
    """The named arrays, and then the candidates and their probabilities. They have no rows if there is no such file."""
    names = (*keys, "candidates", "chances")
    arrays = bundle.read_arrays(file) or dict.fromkeys(names, np.empty((0, CANDIDATES)))
    if missing := [name for name in names if name not in arrays]:
        raise damaged(bundle.folder, f"{file} lacks {missing[0]!r}")
    rankings = arrays["candidates"].shape, arrays["chances"].shape
    if any(shape != (len(arrays[key]), CANDIDATES) for key in keys for shape in rankings):
        raise damaged(bundle.folder, f"the shapes in {file} do not agree")
    return [arrays[name] for name in names]
