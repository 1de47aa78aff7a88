"""The backends by name, and opening one."""

from edgekit.errors import InputError
from edgekit.runtimes.backends.contract import Backend, BackendOptions
from edgekit.runtimes.backends.cpu import CpuBackend
from edgekit.runtimes.backends.cuda import CudaBackend
from edgekit.runtimes.backends.ort_cpu import OrtCpuBackend
from edgekit.runtimes.backends.ort_cuda import OrtCudaBackend
from edgekit.runtimes.backends.ort_wrapped import WrappedBackend
from edgekit.runtimes.backends.placement import NONE, Placement
from edgekit.runtimes.backends.tensorrt import TensorRtBackend
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.option_checks import check_choice, check_integer

BACKENDS: dict[str, type[Backend]] = {
    kind.name: kind for kind in (CudaBackend, OrtCudaBackend, TensorRtBackend, CpuBackend, OrtCpuBackend)
}
"""In the order that `auto` tries them."""


def check_backend_choice(name: str, gpu: int | None, offload: str | int = NONE) -> None:
    check_choice("backend", name, ["auto", *BACKENDS])
    placement, kind = Placement.parse(offload), BACKENDS.get(name)
    if kind and not kind.offloads and (kind.uses_gpu if placement is None else placement):
        raise InputError(f"The {name} backend cannot take offload={offload}. Only cuda shares a model with the CPU.")
    if gpu is not None:
        check_integer("gpu", gpu, 0)
        if name != "auto" and not BACKENDS[name].uses_gpu:
            raise InputError(f"The {name} backend uses no GPU, so it cannot take gpu={gpu}.")


def open_backend(name: str, bundle: Bundle, options: BackendOptions) -> Backend:
    """Opens a named backend. `auto` is resolved in auto_backend.py."""
    if bundle.is_wrapped and name == WrappedBackend.name:
        return WrappedBackend(bundle, options)
    bundle.require_own_graph()
    return BACKENDS[name](bundle, options)
