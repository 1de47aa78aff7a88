"""Checks that an exact backend gives a token the same logits in a prompt, in a tree and alone."""

import numpy as np

from edgekit.errors import BackendError
from edgekit.runtimes.backends.contract import Backend, Segment
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET

_EARLIER = 80
"""The tokens before those compared: more than a block of the KV cache, so that attention has to merge blocks."""
_TREE_PARENTS = [-1, 0, 0, 2, 1, 2, 5]
_PATH = [0, 2, 5, 6]
"""A path through that tree, whose rows must move when they are kept."""
_ALONE = 2


def check_batch_invariance(backend: Backend, vocabulary: list[int]) -> None:
    """Raises a BackendError if any bit differs. The test's text is drawn from the tokens in `vocabulary`."""
    sequence = backend.new_sequence(TARGET, _EARLIER + max(backend.run_sizes) + len(_TREE_PARENTS))
    text = np.random.default_rng(0).choice(vocabulary, sequence.capacity - len(_TREE_PARENTS)).tolist()
    compared = min(max(backend.run_sizes), len(text))

    def go_to(length: int) -> None:
        for start in range(sequence.rewind(length), length, backend.max_rows):
            _extend(backend, sequence, text[start : min(start + backend.max_rows, length)], 0)

    go_to(max(len(text) - backend.max_rows, 0))
    sequence.checkpoint()
    expected = _extend(backend, sequence, text[len(sequence.tokens) :], compared)

    def compare(what: str, actual: Array) -> None:
        """`actual` is for the last tokens that the sequence holds."""
        rows = expected[: compared + len(sequence.tokens) - len(text)][-len(actual) :]
        if (wrong := (rows.view(np.uint32) != actual.view(np.uint32)).any(axis=1)).any():
            raise BackendError(
                f"The {backend.name} backend ({backend.kernels}) disagrees with itself: row {wrong.argmax()} of {what} "
                "has other logits than in a prompt. Try another backend."
            )

    for size in dict.fromkeys(min(size, compared) for size in backend.run_sizes):
        go_to(len(text) - size)
        compare(f"a run of {size} tokens", _extend(backend, sequence, text[-size:], size))

    go_to(len(text) - len(_PATH) - _ALONE)
    rest = iter(text[len(sequence.tokens) :])
    rows = list(range(len(_TREE_PARENTS)))
    tokens = [next(rest) if row in _PATH else text[row] for row in rows]
    logits = backend.run(TARGET, [Segment(sequence, tokens, _TREE_PARENTS, rows)])[0].logits[_PATH]
    sequence.keep(_PATH)
    compare("a tree's path", logits)
    for token in rest:
        compare("a single token after a tree", _extend(backend, sequence, [token], 1))


def _extend(backend: Backend, sequence: Sequence, tokens: list[int], wanted: int) -> Array:
    """Appends the tokens in one run, and returns the logits of the last `wanted`."""
    rows = list(range(len(tokens)))
    logits = backend.run(TARGET, [Segment.chain(sequence, tokens, rows[len(rows) - wanted :])])[0].logits.copy()
    sequence.keep(rows)
    return logits
