"""The GPU backends that tests run on: stand-ins on the twin, and on a real GPU whatever is installed."""

import os
import sys

import pytest

from edgekit.profiles.libraries import Commands, installed_libraries
from edgekit.runtimes.backends.contract import NotInstalledError
from edgekit.runtimes.backends.cuda.driver import Driver
from edgekit.runtimes.backends.cuda.gpu import find_gpu
from edgekit.runtimes.backends.tensorrt.library import Library

ON_TWIN = "TWIN_FOLDER" in os.environ
GPU_SETUPS = [
    *(pytest.param(name, marks=pytest.mark.cuda) for name in ("cuda", "tensorrt", "ort-cuda")),
    pytest.param("tensorrt-10.3", marks=pytest.mark.twin),
]


def use_setup(setup, patch):
    """Gives the backend's name. A setup may add the version of the library to it."""
    name = next((name for name in ("tensorrt", "ort-cuda") if setup.startswith(name)), None)
    if name and ON_TWIN:
        stand_in(name, setup.removeprefix(name).lstrip("-"), patch)
    elif name == "tensorrt":
        try:
            Library(Commands(), capability=find_gpu(Driver(), 0).capability)
        except NotInstalledError as error:
            pytest.skip(error.cause)
    elif name == "ort-cuda" and "onnxruntime-gpu" not in installed_libraries():
        pytest.skip("onnxruntime-gpu is not installed.")
    return name or setup


def stand_in(library, version, patch):
    from support.ort_cuda_stand_in import onnxruntime_gpu
    from support.tensorrt_stand_in import tensorrt

    if library == "ort-cuda":
        patch.setitem(sys.modules, "onnxruntime", onnxruntime_gpu(version or "1.32"))
        return sys.modules["onnxruntime"]
    patch.setenv("EDGEKIT_TENSORRT", library)
    patch.setitem(sys.modules, library, tensorrt(version or "11.4", library))
    return sys.modules[library]


NATIVE = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
