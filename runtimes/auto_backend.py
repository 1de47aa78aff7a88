"""`--backend auto`: measures each backend that can run a bundle, once, and from then on opens the fastest."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from edgekit.errors import BackendError, EdgekitError, ResourceError
from edgekit.profiles.cache import cache_folder, fingerprint, save_record
from edgekit.profiles.conditions import find_conditions
from edgekit.profiles.host import processor_name, read_text
from edgekit.profiles.libraries import installed_libraries
from edgekit.profiles.profile import Profile
from edgekit.runtimes.backends import BACKENDS, check_backend_choice, contract, open_backend
from edgekit.runtimes.backends.contract import Backend, BackendOptions
from edgekit.runtimes.backends.cpu import CpuBackend
from edgekit.runtimes.backends.cuda import CudaBackend
from edgekit.runtimes.backends.cuda.driver import driver_version
from edgekit.runtimes.backends.ort_cpu import OrtCpuBackend
from edgekit.runtimes.backends.placement import Placement
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.manifest import TENSORRT

_ABSENCES = contract.NoDeviceError, contract.NotInstalledError, contract.UnpreparedError
_EXACT_BONUS = 1.1
"""How much faster than our kernels another runtime must be, since it may change the text at near-ties."""

log = logging.getLogger("edgekit")


class BackendSelector:
    def __init__(
        self, bundle: Bundle, options: BackendOptions, measure: Callable[[Backend], Profile] | None = None
    ) -> None:
        """Without `measure`, for short work, `auto` takes the first backend that opens without rewriting the model."""
        self._bundle, self._options, self._measure = bundle, options, measure
        self.profiles: dict[str, Profile] = {}
        """The profiles of the backends that it has opened and measured."""
        key = fingerprint(bundle.identity, processor_name(), options.threads, options.gpu or 0, find_conditions(False))
        self._folder, self._key = cache_folder() / "rankings", key
        self._has_records = bool(measure) and any(self._folder.glob(f"{key}.*"))
        self._speeds = self._saved = self._read()
        """Each backend's device, and its tokens a second."""
        self._refusals = _Refusals()
        self._unprepared = ""

    def open(self, name: str, *, thorough: bool = False) -> Backend:
        """Opens the named or the fastest backend, one at a time. `thorough` measures all again, and builds engines."""
        check_backend_choice(name, self._options.gpu, self._options.offload)
        if name == "auto" and Placement.parse(self._options.offload):
            name = CudaBackend.name
        if name != "auto" or (self._bundle.is_wrapped and self._options.gpu is None):
            return self._open(OrtCpuBackend.name if name == "auto" else name, self._options)
        names = self._candidates()
        rivals = [name for name in names if self._measure and name != OrtCpuBackend.name]  # which is the last resort
        if thorough:
            self._speeds = {}
        held: Backend | None = None
        failed = set() if thorough else self._earlier_failures()
        for name in [name for name in rivals if name not in (*self._speeds, *failed)]:
            if held:
                held.close()
            # Engines take minutes to build, which nobody should meet unasked while the GPU already works.
            has_gpu = any(BACKENDS[each].uses_gpu for each in self._speeds)
            builds = thorough or not has_gpu or TENSORRT in self._bundle.manifest.options
            if not (held := self._try(name, replace(self._options, builds_engines=builds))):
                failed.add(name)
            elif held.placement:  # `--offload auto` asks for the GPU's help
                return held
        best_first = sorted((name for name in rivals if name in self._speeds), key=self._score, reverse=True)
        for name in best_first + [name for name in names if name not in (*best_first, *failed)]:
            if held and held.name != name:
                held.close()
                held = None
            if opened := held or self._try(name, self._options):
                self._log_choice(name, best_first)
                return opened
        raise self._refusals.error()

    def _candidates(self) -> list[str]:
        bundle, names = self._bundle, []
        for name, kind in BACKENDS.items():
            suits = (kind.uses_gpu or self._options.gpu is None) and (
                kind.changes_caches or not (bundle.kv or bundle.kv_budget)
            )
            if not suits or (kind.rewrites_model and not self._measure):
                continue
            if not (refusal := kind.refusal(bundle.graphs.values(), bundle.weights)):
                names.append(name)
                continue
            try:
                if kind.uses_gpu:
                    driver_version()  # a missing driver matters more than anything about the model
                self._refusals.add(kind, BackendError(refusal))
            except contract.NoDeviceError as absence:
                self._refusals.add(kind, absence)
        return names

    def _open(self, name: str, options: BackendOptions) -> Backend:
        """Opens a backend and records its speed, so that one asked for by name competes in `auto` from then on."""
        backend = open_backend(name, self._bundle, options)
        if self._measure:
            with backend.closed_on_failure():
                profile = self.profiles[name] = self._measure(backend)
            if backend.placement:  # not the speed that a ranking compares
                return backend
            is_same_device = self._speeds.get(name, (profile.device,))[0] == profile.device
            self._speeds = (self._speeds if is_same_device else {}) | {name: (profile.device, profile.typical_rate)}
        has_rivals = self._speeds.keys() - {CpuBackend.name, OrtCpuBackend.name}
        if has_rivals and self._speeds != self._saved and not backend.is_debugging:
            save_record(self._speeds_path, json.dumps(self._speeds), quietly=True)
            self._saved = self._speeds
        return backend

    def _try(self, name: str, options: BackendOptions) -> Backend | None:
        try:
            return self._open(name, options)
        except (BackendError, ResourceError) as error:
            self._refusals.add(BACKENDS[name], error)
            self._unprepared = name if isinstance(error, contract.UnpreparedError) else self._unprepared
            if type(error) is BackendError and BACKENDS[name].uses_gpu and not BACKENDS[name].is_exact:
                save_record(self._failure_path(name), str(error), quietly=True)
            return None

    def _earlier_failures(self) -> set[str]:
        """The backends that failed before. Retrying an engine that fails to build, or is wrong, costs minutes."""
        failed = set()
        for name in BACKENDS if self._has_records else ():
            if name not in self._speeds and (cause := read_text(self._failure_path(name))):
                self._refusals.add(BACKENDS[name], BackendError(f"{cause} `--backend {name}` tries it again."))
                failed.add(name)
        return failed

    @cached_property
    def _software(self) -> tuple[object, dict[str, str]]:
        """The driver's and libraries' versions. Slow to find, so never read without a GPU, where no records exist."""
        return _driver(), installed_libraries()

    @property
    def _speeds_path(self) -> Path:
        """The file of saved speeds. Only runtimes key it, so a prepared cache suits a board without other libraries."""
        driver, libraries = self._software
        runtimes = [each for each in libraries.items() if each[0].startswith(("edgekit", "onnxruntime", "tensorrt"))]
        return self._folder / f"{self._key}.{fingerprint(driver, runtimes)}.json"

    def _failure_path(self, name: str) -> Path:
        """The file that records a backend's failure, which is forgotten when the driver or a library changes."""
        key = fingerprint(name, self._software, self._options.context, self._bundle.trusts_engines)
        return self._folder / f"{self._key}.{key}.failure"

    def _score(self, name: str) -> float:
        return self._speeds[name][1] * (_EXACT_BONUS if BACKENDS[name].is_exact else 1)

    def _log_choice(self, chosen: str, ranked: list[str]) -> None:
        self._refusals.explain(BACKENDS[chosen], ranked[: ranked.index(chosen)] if chosen in ranked else [])
        if self._unprepared:
            log.info("%s has no engines yet, and was not compared. `edgekit prepare` builds them.", self._unprepared)
        if len(figures := [f"{name} {self._speeds[name][1]:.0f}" for name in ranked if name in self._speeds]) > 1:
            log.info("Chose the %s backend. Tokens/s by their profiles: %s.", chosen, ", ".join(figures))

    def _read(self) -> dict[str, tuple[str, float]]:
        try:
            saved = json.loads(self._speeds_path.read_bytes()) if self._has_records else {}
            return {name: (str(saved[name][0]), float(saved[name][1])) for name in BACKENDS if name in saved}
        except (OSError, ValueError, TypeError, LookupError):  # then all are measured again
            return {}


def _driver() -> tuple[int, int] | None:
    try:
        return driver_version()
    except contract.NoDeviceError:
        return None


class _Refusals:
    """Why `auto` has passed over backends. It does not remark on hardware or GPU libraries that are simply absent."""

    def __init__(self) -> None:
        self._absences: list[str] = []
        self._faults: dict[type[Backend], tuple[str, type[EdgekitError]]] = {}

    def add(self, kind: type[Backend], error: EdgekitError) -> None:
        if kind.uses_gpu and isinstance(error, _ABSENCES):
            self._absences.append(str(error))
        else:
            self._faults[kind] = str(error), type(error)

    def explain(self, chosen: type[Backend], faster: list[str]) -> None:
        """Warns of the backends that were skipped. Once on a GPU, a CPU backend counts only if it was `faster`."""
        relevant = (kind for kind in self._faults if kind.uses_gpu or not chosen.uses_gpu or kind.name in faster)
        if reasons := [self._faults[kind][0] for kind in relevant]:
            log.warning("Using the %s backend. %s", chosen.name, " ".join(dict.fromkeys(reasons)))

    def error(self) -> EdgekitError:
        # Backends count memory differently, so of those on one device only the first gives its figures.
        firsts: dict[bool | str, tuple[str, type[EdgekitError]]] = {}
        for kind, fault in self._faults.items():
            firsts.setdefault(kind.uses_gpu if fault[1] is ResourceError else kind.name, fault)
        reasons = dict(firsts.values())
        if ResourceError in reasons.values():
            return ResourceError(" ".join(reasons))
        return BackendError("No backend can run this model. " + " ".join(reasons or self._absences[:1]))
