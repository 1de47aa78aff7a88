"""Checks a backend against the logits stored at export, before its first use on a device."""

from collections.abc import Iterator

import numpy as np

from edgekit.errors import BackendError
from edgekit.runtimes.backends.contract import Backend, Segment
from edgekit.runtimes.backends.kv_cache import Sequence
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.manifest import REFERENCE, damaged
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET, path_to
from edgekit.runtimes.validation.batch_invariance import check_batch_invariance

_PREFILL_ROWS = 8
_TREE_PARENTS = [-1, 0, 0, 1, 2, 3, 3, 6]
PROBE_PARENTS = [*range(-1, _PREFILL_ROWS - 1), *(_PREFILL_ROWS + parent for parent in _TREE_PARENTS)]
"""The shape of the test input: a prefill chain, and a tree after it."""
_TREE_ROWS = range(_PREFILL_ROWS, len(PROBE_PARENTS))

MAX_DIVERGENCE = 0.05
"""The limit on the median row's KL divergence, in nats, in chain and tree. INT8 activations cost about 0.01."""
_FIRST_ROW_FACTOR = 3
"""The first row's extra allowance. A first token has huge activations, and INT8 costs it up to 0.9 nats."""
_CACHE_LIMITS = {"int8": (MAX_DIVERGENCE, 1.0), "int4": (0.25, 2.0)}
"""A quantized KV cache's limits, for the median row and for any. Another position's logits are 1 to 10 nats away."""


def check_backend(backend: Backend, bundle: Bundle) -> None:
    """Runs every check that a backend must pass before it first runs a bundle on a device."""
    backend.check_kernels()  # first, since it can name the kernel
    check_against_reference(backend, bundle)
    if backend.is_exact:
        check_batch_invariance(backend, bundle.read_arrays(REFERENCE)["tokens"].tolist())


def check_against_reference(backend: Backend, bundle: Bundle) -> None:
    reference, count = bundle.read_arrays(REFERENCE), len(PROBE_PARENTS)
    shapes = {name: array.shape for name, array in reference.items()}
    if shapes != {"tokens": (count,), "log_probabilities": (count, bundle.target.vocabulary)}:
        raise damaged(bundle.folder, f"{REFERENCE} does not fit the model")
    compare_with(reference, backend, bundle.kv)


def compare_with(reference: dict[str, Array], backend: Backend, kv: str | None = None) -> None:
    typical, worst = _CACHE_LIMITS.get(kv or "", (MAX_DIVERGENCE, backend.row_divergence))
    limits = np.array([worst * _FIRST_ROW_FACTOR, *[worst] * (len(PROBE_PARENTS) - 1)])
    for rows, logits in _probe_runs(backend, reference["tokens"].tolist()):
        divergences = kl_divergence(reference["log_probabilities"][rows], logits)
        for divergence, limit in [(np.median(divergences), typical), *zip(divergences, limits[rows], strict=True)]:
            if not divergence <= limit:
                cause = f"Its keys may be too uneven for an {kv} cache." if kv else "Try another backend."
                raise BackendError(
                    f"The {backend.name} backend ({backend.kernels}) does not reproduce the logits that this bundle "
                    f"was exported with: KL divergence {divergence:.3f}, limit {limit:g}. {cause}"
                )


def log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


def kl_divergence(expected: Array, actual: Array) -> Array:
    """The KL divergence for each row of two arrays of logits."""
    with np.errstate(invalid="ignore"):
        expected, actual = log_softmax(expected), log_softmax(actual)
    result: Array = (np.exp(expected) * (expected - actual)).sum(axis=-1)
    return result


def _probe_runs(backend: Backend, tokens: list[int]) -> Iterator[tuple[slice, Array]]:
    """Yields slices of the reference's rows, each with the backend's logits for them."""
    sequence, chain = backend.new_sequence(TARGET, backend.max_rows), tokens[:_PREFILL_ROWS]
    yield slice(_PREFILL_ROWS), backend.extend(TARGET, sequence, chain, scores_all=True)
    yield slice(_PREFILL_ROWS, None), _tree(backend, sequence, tokens)
    if not backend.warm_up_runs:
        return
    # TensorRT and ONNX Runtime pick kernels by shape and replay CUDA graphs, so each of those paths is checked too.
    sequence.rewind(0)
    prompt = (chain * backend.max_rows)[: min(backend.max_rows, sequence.capacity)]
    (scores,) = backend.run(TARGET, [Segment.chain(sequence, prompt, list(range(len(chain))))])
    yield slice(_PREFILL_ROWS), scores.logits
    sequence.rewind(0)
    yield slice(_PREFILL_ROWS), np.vstack([backend.extend(TARGET, sequence, [token]) for token in chain])
    yield slice(_PREFILL_ROWS, None), _tree(backend, sequence, tokens)


def _tree(backend: Backend, sequence: Sequence, tokens: list[int]) -> Array:
    if not backend.takes_trees:
        return np.array([_logits_by_path(backend, sequence, tokens, row) for row in _TREE_ROWS])
    tree = Segment(sequence, tokens[_PREFILL_ROWS:], _TREE_PARENTS, list(range(len(_TREE_PARENTS))), scores_all=True)
    return backend.run(TARGET, [tree])[0].logits


def _logits_by_path(backend: Backend, sequence: Sequence, tokens: list[int], row: int) -> Array:
    path = path_to(row, PROBE_PARENTS)[sequence.rewind(_PREFILL_ROWS) :]
    logits: Array = backend.extend(TARGET, sequence, [tokens[each] for each in path])[-1]
    return logits
