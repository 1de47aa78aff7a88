"""The backends by name, and the choice that `auto` makes among them."""

import logging
from collections.abc import Callable

from edgekit.errors import BackendError, EdgekitError, InputError, ResourceError
from edgekit.runtimes.backends.contract import Backend, BackendOptions, NoDeviceError
from edgekit.runtimes.backends.cpu import CpuBackend
from edgekit.runtimes.backends.cuda import CudaBackend
from edgekit.runtimes.backends.ort_cpu import OrtCpuBackend
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.checks import check_choice, check_integer

BACKENDS: dict[str, type[Backend]] = {backend.name: backend for backend in (CudaBackend, CpuBackend, OrtCpuBackend)}
"""In the order that `auto` tries them."""

log = logging.getLogger("edgekit")


def check_backend_choice(name: str, gpu: int | None) -> None:
    check_choice("backend", name, ["auto", *BACKENDS])
    if gpu is not None:
        check_integer("gpu", gpu, 0)
        if name not in ("auto", CudaBackend.name):
            raise InputError(f"The {name} backend uses no GPU, so it cannot take gpu={gpu}.")


def open_backend(
    name: str, bundle: Bundle, options: BackendOptions, prepare: Callable[[Backend], None] = lambda backend: None
) -> Backend:
    """A backend counts as working once `prepare` has passed. Naming a backend or a GPU rules out every other."""
    check_backend_choice(name, options.gpu)
    if name != "auto" or options.gpu is not None:
        return _open(BACKENDS.get(name, CudaBackend), bundle, options, prepare)
    reasons: dict[str, type[EdgekitError]] = {}
    for candidate in BACKENDS.values():
        try:
            backend = _open(candidate, bundle, options, prepare)
        except NoDeviceError:
            continue
        except (BackendError, ResourceError) as error:
            reasons[str(error)] = type(error)
            continue
        if reasons:
            log.warning("Using the %s backend. %s", backend.name, " ".join(reasons))
        return backend
    if ResourceError in reasons.values():
        raise ResourceError(" ".join(reasons))
    raise BackendError("No backend can run this model. " + " ".join(reasons))


def _open(kind: type[Backend], bundle: Bundle, options: BackendOptions, prepare: Callable[[Backend], None]) -> Backend:
    backend = kind(bundle, options)
    try:
        prepare(backend)
    except BaseException:
        backend.close()
        raise
    return backend
