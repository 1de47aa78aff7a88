"""Times the matmuls on 8 SMs of a large GPU. Each then has all the bandwidth that it can use, as on an Orin it must."""

import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

from edgekit.errors import BackendError
from edgekit.runtimes.backends.cuda import CudaBackend
from edgekit.runtimes.backends.cuda.arguments import MatmulArguments
from edgekit.runtimes.backends.cuda.device import Device, Launch
from edgekit.runtimes.backends.cuda.tilings import candidates, splits_for
from edgekit.runtimes.ir.graph import TARGET

PROCESSORS = 8
_LAYERS = 8


def gigabytes_for_each_sm(backend: CudaBackend, rows: int) -> float | None:
    """A second, over all of a step's matmuls, each with its best tiling. None if the driver cannot confine them."""
    try:
        return _bytes_per_second_and_sm(backend, rows) / 1e9
    except (BackendError, RuntimeError) as error:
        if not backend.device.is_open:  # a kernel has faulted
            raise
        print(f"Cannot confine work to {PROCESSORS} SMs: {error}")
        return None


def _bytes_per_second_and_sm(backend: CudaBackend, rows: int) -> float:
    total_bytes = total_seconds = 0.0
    with backend.device as device, _confined(device) as processors:
        backend.step.send_words(array("I", [rows, rows]))
        for (shape, _), matmuls in backend.programs[TARGET].matmuls().items():
            splits = splits_for(shape, processors)
            sample = [
                MatmulArguments(each.matrix, each.operand, each.rows, splits=splits) for each in matmuls[:_LAYERS]
            ]
            best = min(
                _time(device, [tiling.launch(backend.library, shape, rows, arguments) for arguments in sample])
                for tiling in candidates(shape.format, splits, rows) * 2
            )
            total_bytes += len(matmuls) * sum(shape.part_bytes)
            total_seconds += best * len(matmuls) / len(sample)
    return total_bytes / total_seconds / processors


def _time(device: Device, launches: list[Launch]) -> float:
    launches[0].kernel.load()
    device.wait()
    start = time.perf_counter()
    for launch in launches:
        device.launch(launch)
    device.wait()
    return time.perf_counter() - start


@contextmanager
def _confined(device: Device) -> Iterator[int]:
    """Sends the device's work to a green context, which needs CUDA 12.4. Gives the SMs that it really has."""
    api, call, handle = device.driver.api, device.driver.call, device.gpu.handle
    whole = call("cuDeviceGetDevResource", handle, api.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    (part,), _, _ = call("cuDevSmResourceSplitByCount", 1, whole, 0, PROCESSORS)
    description = call("cuDevResourceGenerateDesc", [part], 1)
    context = call("cuGreenCtxCreate", description, handle, api.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    usual = device.stream
    device.stream = call("cuGreenCtxStreamCreate", context, api.CUstream_flags.CU_STREAM_NON_BLOCKING, 0)
    try:
        yield part.sm.smCount
    finally:
        call("cuStreamDestroy", device.stream)
        call("cuGreenCtxDestroy", context)
        device.stream = usual
