"""What the stand-ins for other runtimes share: the twin's memory, and ONNX Runtime's CPU provider to do the sums."""

import ctypes
import importlib.machinery
import importlib.util

import numpy as np
import onnxruntime


def new_module(name, version, **members):
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    module.__dict__.update(members, __version__=version)
    return module


def twin(function, *arguments):
    return getattr(ctypes.CDLL("libcuda.so.1"), f"twin_{function}")(*arguments)


def view(address, dtype, shape):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    assert address % 256 == 0 and twin("is_allocated", ctypes.c_void_p(address), ctypes.c_size_t(size))
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def cpu_session(model):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    settings.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")  # or it rounds activations
    return onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
