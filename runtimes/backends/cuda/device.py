"""A CUDA context and stream on one GPU, and the memory, modules and CUDA graphs that they own."""

import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from edgekit.errors import BackendError
from edgekit.runtimes.backends.cuda.compiler import Variant
from edgekit.runtimes.backends.cuda.driver import Driver
from edgekit.runtimes.backends.cuda.gpu import Gpu
from edgekit.runtimes.ir.elements import Array

MAX_SHARED_BYTES = 99 << 10
"""The shared memory that a thread block can have on every supported GPU."""

_Owned = dict[tuple[str, int], Any]


class Kernel(NamedTuple):
    name: str
    variant: Variant
    load: Callable[[], Any]
    """Returns the driver's function handle, compiling the kernel if need be."""

    def __str__(self) -> str:
        defines = ", ".join(f"{name}={value}" for name, value in self.variant.defines)
        return f"{self.name} ({defines})" if defines else self.name


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    threads: int
    arguments: ctypes.Structure
    shared_bytes: int = 0


class Rows(NamedTuple):
    address: int
    pitch: int
    """Bytes from one row to the next."""


class Device:
    """Use it in a `with` block, which makes its context the calling thread's."""

    def __init__(self, driver: Driver, gpu: Gpu, single_steps: bool = False) -> None:
        """With `single_steps`, no CUDA graph is captured and the stream is synchronized after each kernel."""
        self.driver, self.gpu, self._single_steps = driver, gpu, single_steps
        self.abandoned: list[int] = []
        """Memory to free when the device is next entered: a finalizer may run in any thread and at any time."""
        self._api = driver.api
        self._context = driver.call("cuDevicePrimaryCtxRetain", gpu.handle)
        self._owned: _Owned = {}
        self._release = weakref.finalize(self, _release, self._api, gpu.handle, self._context, self._owned)
        self._release.atexit = False
        self._closed_because = "The model has been closed."
        try:
            with self:
                flags = self._api.CUstream_flags.CU_STREAM_NON_BLOCKING
                self.stream = self._own("cuStreamDestroy", self.call("cuStreamCreate", flags))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Device":
        self.call("cuCtxPushCurrent", self._context)
        try:
            while self.abandoned:
                self.free(self.abandoned.pop())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._api.cuCtxPopCurrent()

    @property
    def is_open(self) -> bool:
        return self._release.alive

    def close(self) -> None:
        self._release()

    def call(self, function: str, *arguments: Any) -> Any:
        if not self.is_open:
            raise BackendError(self._closed_because)
        try:
            return self.driver.call(function, *arguments)
        except BackendError as error:
            # A failed context stays failed until all have let go of it, which must not wait for the caller.
            self.close()
            advice = "That can follow a suspend. Load the model again, or else restart the program."
            self._closed_because = f"{error} {advice}"
            raise BackendError(self._closed_because) from error

    def free_bytes(self) -> int:
        return int(self.call("cuMemGetInfo")[0])

    def own_free_bytes(self) -> int | None:
        """Free GPU memory, or None on an integrated GPU, whose driver counts the reclaimable page cache as used."""
        return None if self.gpu.shares_memory else self.free_bytes()

    def allocate(self, size: int) -> int:
        """The address of zeroed memory."""
        address = int(self._own("cuMemFree", self.call("cuMemAlloc", size)))
        self.clear(address, size)
        return address

    def free(self, address: int) -> None:
        self.wait()
        self._destroy("cuMemFree", address)

    def allocate_pinned(self, size: int) -> tuple[Array, int]:
        """Pinned host memory that kernels can reach, and its device address. Closing the device frees it."""
        host = self._own("cuMemFreeHost", self.call("cuMemHostAlloc", size, self._api.CU_MEMHOSTALLOC_DEVICEMAP))
        memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(host))
        return memory, int(self.call("cuMemHostGetDevicePointer", host, 0))

    def clear(self, address: int, size: int) -> None:
        self.call("cuMemsetD8Async", address, 0, size, self.stream)

    def clear_rows(self, rows: Rows, width: int, count: int) -> None:
        self.call("cuMemsetD2D8Async", *rows, 0, width, count, self.stream)

    def copy_rows(self, to: Rows, source: Rows, width: int, count: int) -> None:
        copy = self._api.CUDA_MEMCPY2D()
        copy.srcMemoryType = copy.dstMemoryType = self._api.CUmemorytype.CU_MEMORYTYPE_DEVICE
        (copy.dstDevice, copy.dstPitch), (copy.srcDevice, copy.srcPitch) = to, source
        copy.WidthInBytes, copy.Height = width, count
        self.call("cuMemcpy2DAsync", copy, self.stream)

    def upload(self, address: int, values: Array) -> None:
        values = np.ascontiguousarray(values)
        self.start_upload(address, values.ctypes.data, values.nbytes)
        self.wait()

    def start_upload(self, address: int, host_address: int, size: int) -> None:
        """Queues a copy to the device. The source must not change until the next `wait`."""
        self.call("cuMemcpyHtoDAsync", address, host_address, size, self.stream)

    def download(self, address: int, into: Array) -> Array:
        self.start_download(address, into.ctypes.data, into.nbytes)
        self.wait()
        return into

    def start_download(self, address: int, host_address: int, size: int) -> None:
        if size:
            self.call("cuMemcpyDtoHAsync", host_address, address, size, self.stream)

    def wait(self) -> None:
        self.call("cuStreamSynchronize", self.stream)

    def load_module(self, cubin: bytes) -> Any:
        return self._own("cuModuleUnload", self.call("cuModuleLoadData", cubin))

    def function(self, module: Any, name: str) -> Any:
        function, attributes = self.call("cuModuleGetFunction", module, name.encode()), self._api.CUfunction_attribute
        fixed = self.call("cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call("cuFuncSetAttribute", function, limit, MAX_SHARED_BYTES - fixed)
        return function

    def launch(self, launch: Launch) -> None:
        if self._single_steps:
            self.launch_alone(launch, str(launch.kernel))
        else:
            self._enqueue(launch)

    def launch_alone(self, launch: Launch, name: str) -> None:
        """Synchronizes before and after the launch, so that a fault can be blamed on this kernel."""
        launch.kernel.load()  # a failure to compile is not a fault
        self.wait()
        try:
            self._enqueue(launch)
            self.wait()
        except BackendError as error:
            raise BackendError(f"The kernel {name} faulted. {error.__cause__}") from error

    def _enqueue(self, launch: Launch, overlapping: bool = False) -> None:
        api, pointers = self._api, ctypes.c_void_p(ctypes.addressof(launch.arguments))
        if not overlapping:
            shape = (*launch.grid, launch.threads, 1, 1, launch.shared_bytes)
            self.call("cuLaunchKernel", launch.kernel.load(), *shape, self.stream, ctypes.addressof(pointers), 0)
            return
        attribute = api.CUlaunchAttribute()
        attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config = api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes, config.hStream = launch.shared_bytes, self.stream
        config.attrs, config.numAttrs = [attribute], 1
        self.call("cuLaunchKernelEx", config, launch.kernel.load(), ctypes.addressof(pointers), 0)

    def capture(self, launches: Iterable[Launch]) -> Any:
        """Captures the launches as a CUDA graph for `start`. Its first kernel waits for all earlier work."""
        launches = list(launches)
        if self._single_steps:
            return launches
        for launch in launches:
            launch.kernel.load()  # now, and not during the capture
        self._begin_capture()
        try:
            for index, launch in enumerate(launches):
                self._enqueue(launch, overlapping=index > 0 and self.gpu.overlaps_kernels)
        finally:  # also after Ctrl-C, or the stream would go on capturing
            graph = self._own("cuGraphDestroy", self.call("cuStreamEndCapture", self.stream))
        return self._instantiate(graph)

    def try_capture(self, enqueue: Callable[[], bool]) -> Any:
        """Captures another library's work as a CUDA graph, or returns None if it cannot be captured."""
        self._begin_capture()
        try:
            is_queued = enqueue()
        finally:
            failed, graph = self._api.cuStreamEndCapture(self.stream)
        if failed:
            return None
        self._own("cuGraphDestroy", graph)
        if is_queued:
            return self._instantiate(graph)
        self._destroy("cuGraphDestroy", graph)
        return None

    def start(self, graph: Any) -> None:
        if self._single_steps:
            for launch in graph:
                self.launch(launch)
        else:
            self.call("cuGraphLaunch", graph, self.stream)

    def discard(self, graph: Any) -> None:
        if not self._single_steps:
            self._destroy("cuGraphExecDestroy", graph)

    def time_graphs(self, graphs: list[Any]) -> list[float]:
        """Each CUDA graph's seconds, by CUDA events. They are queued together, so the GPU never waits for the host."""
        events = [self._own("cuEventDestroy", self.call("cuEventCreate", 0)) for _ in range(len(graphs) + 1)]
        for graph, event in zip([graphs[-1], *graphs], events, strict=True):  # the first only gives the host a lead
            self.start(graph)
            self.call("cuEventRecord", event, self.stream)
        self.wait()
        seconds = [self.call("cuEventElapsedTime", *pair) / 1e3 for pair in itertools.pairwise(events)]
        for event in events:
            self._destroy("cuEventDestroy", event)
        return seconds

    def _begin_capture(self) -> None:
        self.call("cuStreamBeginCapture", self.stream, self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)

    def _instantiate(self, graph: Any) -> Any:
        executable = self._own("cuGraphExecDestroy", self.call("cuGraphInstantiate", graph, 0))
        self._destroy("cuGraphDestroy", graph)
        return executable

    def _own(self, destructor: str, handle: Any) -> Any:
        self._owned[destructor, int(handle)] = handle
        return handle

    def _destroy(self, destructor: str, handle: Any) -> None:
        self.call(destructor, self._owned.pop((destructor, int(handle))))


def _release(api: Any, gpu: Any, context: Any, owned: _Owned) -> None:
    """Frees all that a device owns. It ignores failures: on a lost device, releasing the context frees all."""
    (failed,) = api.cuCtxPushCurrent(context)
    for (destructor, _), handle in owned.items():
        if destructor == "cuStreamDestroy":  # waiting for the whole context would spoil another model's capture
            api.cuStreamSynchronize(handle)
    for (destructor, _), handle in reversed(owned.items()):
        getattr(api, destructor)(handle)
    if not failed:
        api.cuCtxPopCurrent()
    api.cuDevicePrimaryCtxRelease(gpu)
