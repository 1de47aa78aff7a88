"""The backends by name, and the choice that `auto` makes among them."""

import logging

from edgekit.errors import BackendError
from edgekit.runtimes.backends.contract import Backend, BackendOptions
from edgekit.runtimes.backends.cpu import CpuBackend
from edgekit.runtimes.backends.ort_cpu import OrtCpuBackend
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.checks import check_choice

BACKENDS: dict[str, type[Backend]] = {backend.name: backend for backend in (CpuBackend, OrtCpuBackend)}
"""In the order that `auto` tries them."""

log = logging.getLogger("edgekit")


def check_backend_name(name: str) -> None:
    check_choice("backend", name, ["auto", *BACKENDS])


def open_backend(name: str, bundle: Bundle, options: BackendOptions) -> Backend:
    check_backend_name(name)
    if name != "auto":
        return BACKENDS[name](bundle, options)
    reasons: list[str] = []
    for candidate in BACKENDS.values():
        try:
            backend = candidate(bundle, options)
        except BackendError as error:
            reasons.append(str(error))
            continue
        if reasons:
            log.warning("Using the %s backend. %s", backend.name, " ".join(reasons))
        return backend
    raise BackendError("No backend can run this model. " + " ".join(reasons))
