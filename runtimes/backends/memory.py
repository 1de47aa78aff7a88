"""Large blocks of host memory, and the check that a model fits."""

import contextlib
import mmap
import os
import tempfile
from bisect import bisect
from collections.abc import Callable
from pathlib import Path

import numpy as np

from edgekit.errors import ResourceError
from edgekit.profiles.host import available_memory
from edgekit.runtimes.backends.contract import BackendOptions, Room
from edgekit.runtimes.backends.encoder_passes import encoder_bytes
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.option_checks import format_size

RUNTIME_BYTES = 250_000_000
"""An allowance for Python, the tokenizer, activations and the drafters' tables."""
BANDWIDTH_TEST_BYTES = 192 << 20
"""Twice the largest cache of a consumer processor."""
_UNUSED_ALLOWANCE = 64 << 20
"""What is left of RUNTIME_BYTES as a model first loads."""

_HUGE_PAGE = 2 << 20


def allocate(size: int, spill_folder: Path | None = None) -> Array:
    """Zeroed bytes that take no memory until written. They use huge pages, which are faster to stream through."""
    try:
        if spill_folder:
            with tempfile.TemporaryFile(dir=spill_folder) as file:
                os.posix_fallocate(file.fileno(), 0, size)  # a full disk would otherwise be a bus error
                return np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
        pages = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise ResourceError(f"Cannot allocate {format_size(size)}: {error}.") from error
    with contextlib.suppress(OSError):  # a kernel without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(pages, np.uint8)
    start = -block.ctypes.data % _HUGE_PAGE
    return block[start : start + size]


def bandwidth_test_bytes(room: Room) -> int:
    """Less where memory is short. A large cache may then flatter the bandwidth, which beats passing the limit."""
    spare = BANDWIDTH_TEST_BYTES if room.spare_bytes is None else room.spare_bytes >> 20 << 20
    return min(BANDWIDTH_TEST_BYTES, _UNUSED_ALLOWANCE + spare)


def check_host_fit(bundle: Bundle, options: BackendOptions, weights: int) -> Room:
    runtime = encoder_bytes(bundle.graphs, bundle.weights, bundle.most_patches)
    return check_fit(options, 0 if options.spill_folder else weights, bundle.cache_bytes, runtime, gpu_free=None)


def most_host_bytes(bundle: Bundle, context: int, texts: int) -> int:
    """What a model will take with the caches of so many texts full, before any backend has packed its weights."""
    runtime = RUNTIME_BYTES + encoder_bytes(bundle.graphs, bundle.weights, bundle.most_patches)
    return bundle.resident_bytes + texts * bundle.cache_bytes(context) + bundle.picture_bytes(context) + runtime


def longest_context(cache: Callable[[int], int], room: int, limit: int, step: int) -> int:
    """The longest multiple of `step`, up to `limit`, whose cache fits in `room` bytes."""
    return step * bisect(range(step, limit + 1, step), room, key=cache)


def check_fit(
    options: BackendOptions, weights: int, cache: Callable[[int], int], runtime: int, gpu_free: int | None
) -> Room:
    """Raises if the model does not fit. Sizes are bytes. `gpu_free` is None in host memory, which a GPU may share."""
    if is_on_host := gpu_free is None:
        runtime += RUNTIME_BYTES
    limits = {"this machine has": available_memory()} if is_on_host else {"the GPU has": gpu_free}
    context, fixed = options.context, weights + runtime
    named = {"the memory limit is": options.memory_limit, **limits}
    if not (known := [(size, name) for name, size in named.items() if size is not None]):
        return Room()
    limit, name = min(known)
    if (spare := limit - fixed - cache(context)) >= 0:
        return Room(spare, cache(context), is_on_host)
    fitting = longest_context(cache, limit - fixed, context, 64)
    raise ResourceError(
        f"The model needs {format_size(fixed + cache(context))} (weights {format_size(weights)}, "
        f"cache for {context} tokens {format_size(cache(context))}, runtime {format_size(runtime)}), "
        f"but {name} {format_size(limit)}. "
        + (f"A context of {fitting} fits." if fitting else "Use a smaller model or a lower precision.")
    )
