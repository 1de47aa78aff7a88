"""Electrical power, from a Jetson's rails or from NVML."""

import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pynvml

from edgekit.profiles.host import ROOT, read_text
from edgekit.profiles.nvml import ask, nvml_session

_INPUT_RAILS = ("VDD_IN", "VIN")
"""The module's input rails. A module without one reports the separate rails, which are summed."""
_SEPARATE_RAILS = ("VDD_GPU_SOC", "VDD_CPU_CV", "VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0")
_SAMPLING_SECONDS = 0.05


@dataclass
class Reading:
    watts: float | None = None
    """The mean, once the watch has ended. None if the sensor gave nothing."""


@dataclass(frozen=True)
class Sensor:
    name: str
    watts: Callable[[], float | None]
    joules: Callable[[], float | None] = lambda: None
    """An energy counter. It is preferred to `watts`, which a GPU averages over the last second."""

    @contextlib.contextmanager
    def watch(self) -> Iterator[Reading]:
        reading, ended = Reading(), threading.Event()
        samples: list[float | None] = []

        def sample() -> None:
            samples.append(self.watts())
            while not ended.wait(_SAMPLING_SECONDS):
                samples.append(self.watts())

        sampler = threading.Thread(target=sample, daemon=True)
        before, start = self.joules(), time.perf_counter()
        sampler.start()
        try:
            yield reading
            after, seconds = self.joules(), time.perf_counter() - start
        finally:
            ended.set()
            sampler.join()
        if before is not None and after is not None and after > before:
            reading.watts = (after - before) / seconds
        elif valid := [watts for watts in samples if watts]:
            reading.watts = statistics.fmean(valid)


def board_sensor(root: Path = ROOT) -> Sensor | None:
    """The whole module's power, with the carrier board's on a Thor."""
    return _ina238(root) or _ina3221(root)


def _ina238(root: Path) -> Sensor | None:
    """Thor's input rail. The chip has one channel, so the label is the device's own."""
    labels = root.glob("sys/bus/i2c/drivers/ina238/*/hwmon/hwmon*/label")
    if not (label := next((label for label in labels if read_text(label) in _INPUT_RAILS), None)):
        return None

    def watts() -> float | None:
        microwatts = read_text(label.with_name("power1_input"))
        return int(microwatts) / 1e6 if microwatts.isdecimal() else None

    return Sensor(f"INA238 {read_text(label)}", watts) if watts() else None


def _ina3221(root: Path) -> Sensor | None:
    rails = {read_text(label): label for label in root.glob("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in?_label")}
    names = [name for name in _INPUT_RAILS if name in rails][:1] or [name for name in _SEPARATE_RAILS if name in rails]

    def watts() -> float | None:
        try:
            return sum(_rail_watts(rails[name]) for name in names)
        except ValueError:
            return None

    return Sensor(f"INA3221 {' + '.join(names)}", watts) if watts() else None


def _rail_watts(label: Path) -> float:
    channel = label.name[2]
    millivolts, milliamps = (int(read_text(label.with_name(f"{kind}{channel}_input"))) for kind in ("in", "curr"))
    return millivolts * milliamps / 1e6


@contextlib.contextmanager
def gpu_sensor(bus_id: Callable[[], str]) -> Iterator[Sensor | None]:
    """The GPU's power alone. Among several it is found by PCI bus id, since NVML and CUDA number them differently."""

    def find() -> object:
        if pynvml.nvmlDeviceGetCount() == 1:
            return pynvml.nvmlDeviceGetHandleByIndex(0)
        return pynvml.nvmlDeviceGetHandleByPciBusId(bus_id())

    def watts() -> float | None:
        return ask(lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000)

    def joules() -> float | None:
        return ask(lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000)

    with nvml_session():
        handle = ask(find)
        yield Sensor("NVML", watts, joules) if handle is not None and (watts() or joules()) else None
