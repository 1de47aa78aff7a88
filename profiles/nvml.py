"""The GPUs as NVML describes them. Boards with shared memory refuse many of its questions, and those stay None."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import pynvml

_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class NvmlGpu:
    name: str | None
    capability: str | None
    driver: str | None
    memory_bytes: int | None
    free_bytes: int | None
    power_limit_watts: float | None


def nvml_gpus() -> list[NvmlGpu]:
    """Empty without NVML, which JetPack 5 and many containers lack."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        return [_describe(index) for index in range(ask(pynvml.nvmlDeviceGetCount) or 0)]
    finally:
        ask(pynvml.nvmlShutdown)


def _describe(index: int) -> NvmlGpu:
    def handle() -> object:
        return pynvml.nvmlDeviceGetHandleByIndex(index)

    return NvmlGpu(
        name=ask(lambda: pynvml.nvmlDeviceGetName(handle())),
        capability=ask(lambda: "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(handle()))),
        driver=ask(pynvml.nvmlSystemGetDriverVersion),
        memory_bytes=ask(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle()).total),
        free_bytes=ask(lambda: pynvml.nvmlDeviceGetMemoryInfo(handle()).free),
        power_limit_watts=ask(lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle()) / 1000),
    )


def ask(question: Callable[[], _Answer]) -> _Answer | None:
    try:
        return question()
    except pynvml.NVMLError:
        return None
