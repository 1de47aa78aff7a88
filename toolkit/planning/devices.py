"""Finds the device that a user names: this machine, a profile file from another, or one of the catalogue."""

import contextlib
import json
import logging
from pathlib import Path

from edgekit.errors import EdgekitError, InputError
from edgekit.exporters.progress import Progress
from edgekit.planning.device_benchmark import probe_device
from edgekit.planning.random_bundle import RandomBundle, llama_shape
from edgekit.profiles import catalogue
from edgekit.profiles.board import find_board
from edgekit.profiles.cache import cache_folder, fingerprint, save_record
from edgekit.profiles.conditions import KERNELS, POWER_MODE, changes, find_conditions
from edgekit.profiles.cost import BACKEND_TRAITS
from edgekit.profiles.device import MEASURED, Device, Fact
from edgekit.profiles.host import available_memory, default_threads, total_memory
from edgekit.profiles.nvml import nvml_gpus
from edgekit.runtimes.auto_backend import BackendSelector
from edgekit.runtimes.backends.contract import BackendOptions
from edgekit.runtimes.backends.cuda import CudaBackend
from edgekit.runtimes.ir.elements import INT8
from edgekit.runtimes.option_checks import check_choice, check_integer, user_path

log = logging.getLogger("edgekit")


class ThisMachine:
    def __init__(self, backend: str = "auto", threads: int | None = None, gpu: int | None = None) -> None:
        """Opens a tiny network, to learn which kernels run here."""
        check_choice("For a device's profile, backend", backend, ["auto", *BACKEND_TRAITS])
        self._threads, self._gpu = default_threads() if threads is None else threads, gpu
        check_integer("threads", self._threads, 1, 1024)
        tiny = RandomBundle(llama_shape(1, 64, 64, 1, 1, 64), 64, INT8)
        selector = BackendSelector(tiny, BackendOptions(64, self._threads, gpu=gpu))
        with contextlib.closing(selector.open(backend)) as opened:
            self._backend = opened.name
            self._memory, self._is_shared = available_memory() or total_memory() or 0, True
            if isinstance(opened, CudaBackend) and not opened.device.gpu.shares_memory:
                with opened.device as device:
                    self._memory, self._is_shared = device.free_bytes() + BACKEND_TRAITS["cuda"].fixed_bytes, False
            self.name = opened.device_name + ("" if opened.uses_gpu else f", {self._threads} threads")
            kernels = f"{opened.kernels}, build {opened.build[:12]}"
            self.conditions = find_conditions(opened.uses_gpu) | {KERNELS: kernels}
        self._path = cache_folder() / "devices" / f"{fingerprint(self.name, self._backend, self.conditions)}.json"

    def saved(self) -> Device | None:
        """The cached profile for the present conditions, if any. Others are kept for when their conditions return."""
        try:
            device = Device.read(self._path)
            if (device.name, device.conditions) != (self.name, self.conditions):
                raise ValueError(f"it is of another device or setting, {device.name}")
            return device
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            log.warning("Ignoring the profile %s: %s", self._path, error)
            return None

    def profile(self, progress: Progress, redo: bool = False) -> Device:
        if not redo and (device := self.saved()):
            return device
        rates, bandwidth, steps = probe_device(self._backend, self._threads, self._gpu, progress)
        figures = {
            "free memory in MiB": self._memory >> 20,
            catalogue.BANDWIDTH: round(bandwidth / 1e9, 1) or bandwidth / 1e9,
            "INT4 products in TOPS": float(f"{2 * rates.int4_per_second / 1e12:.3g}"),
        }
        facts = {name: Fact(value, MEASURED) for name, value in figures.items()}
        device = Device(self.name, self._backend, self._memory, self._is_shared, rates, facts, self.conditions, steps)
        save_record(self._path, json.dumps(device.to_dict(), indent=1))
        return device


def find_device(name: str, progress: Progress) -> Device:
    if name == "here":
        return ThisMachine().profile(progress)
    if (path := user_path(name)).is_file() or path.suffix == ".json":
        return _read_profile(path)
    listed = catalogue.look_up(name)
    if _is_here(name) and (measured := ThisMachine().saved()) and measured.backend == listed.backend:
        return measured
    return listed


def _is_here(name: str) -> bool:
    board = find_board()
    hardware = [board.module] if board else [gpu.name for gpu in nvml_gpus()[:1]]
    return any(catalogue.describes(name, each or "", find_conditions(False).get(POWER_MODE)) for each in hardware)


def _read_profile(path: Path) -> Device:
    """Reads a profile that the user names. A damaged one is refused, since nothing says which device to measure."""
    try:
        device = Device.read(path)
    except OSError as error:
        raise InputError(f"Cannot read the profile {path}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(
            f"Cannot use the profile {path}: {error}. Measure afresh on its device: edgekit profile -o board.json"
        ) from error
    with contextlib.suppress(EdgekitError):  # if no backend runs here, the profile is another machine's
        here = ThisMachine()
        if here.name == device.name and (changed := "; ".join(changes(device.conditions, here.conditions))):
            log.warning("%s is stale for this machine: %s. `--device here` measures it afresh.", path, changed)
    return device
