"""The compiled kernels, and the structures of kernels/cpu/program.h and machine.h."""

import ctypes
import functools
import importlib.util
import os
from ctypes import POINTER, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

from edgekit.errors import BackendError
from edgekit.profiles.libraries import Commands
from edgekit.runtimes.backends.contract import SetupError

TILE = 16
CACHE_BLOCK = 64
MAX_ROWS = 64
MAX_HEAD_SIZE = 256
SPAN_END_BYTES = 8

ROW_KINDS = (
    *("embed", "norm", "silu", "multiply", "add", "gather_rows", "angles", "rotary", "quantize", "rank"),
    *("columns", "put_out", "concatenate", "spread", "gelu", "softcap"),
)
KINDS = (*ROW_KINDS, "linear", "write_keys", "write_values", "attention")


def _integers(*names: str) -> list[tuple[str, type[c_int32]]]:
    return [(name, c_int32) for name in names]


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64))


class Matrix(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_integers("outputs", "inputs", "bits", "group", "shifted"))


class CacheEntry(ctypes.Structure):
    _fields_ = (("offset", c_int64), *_integers("heads", "head_size", "bits", "is_keys"))


class Op(ctypes.Structure):
    _fields_ = (
        *_integers("kind", "starts_stage", "on_selected", "width", "piece", "window", "sinks", "bidirectional"),
        ("factor", c_float),
        ("cap", c_float),
        *((name, Tensor) for name in ("out", "a", "b")),
        ("matrix", Matrix),
        ("keys", CacheEntry),
        ("values", CacheEntry),
    )


class NativeProgram(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("machine", "ops", "entries")),
        *((name, c_int64) for name in ("op_count", "entry_count", "block_bytes")),
    )


def library_path() -> Path:
    spec = importlib.util.find_spec(f"{__package__}._kernels")
    if not spec or not spec.origin:
        raise SetupError(
            "The cpu backend was not built, because edgekit was installed without a working C compiler. "
            "For full speed, go to edgekit's clone and install it again.",
            Commands().c_compiler,
        )
    return Path(spec.origin)


@functools.cache
def open_library(path: Path) -> ctypes.CDLL:
    """ctypes releases the GIL during each call."""
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise SetupError(
            f"The cpu backend cannot be loaded ({error}). Go to edgekit's clone.", Commands().c_compiler
        ) from error
    machine, pointer = c_void_p, c_void_p
    for name, result, arguments in (
        ("instruction_set", c_char_p, [c_int]),
        ("open", machine, [c_int, c_int, c_int]),
        ("close", None, [machine]),
        ("read", None, [machine, pointer, c_int, c_int]),
        ("packed_bytes", c_size_t, [POINTER(Matrix)]),
        ("pack", None, [machine, POINTER(Matrix), pointer, pointer, c_int, c_int]),
        ("step", None, [pointer, pointer]),
        ("keep", None, [pointer, pointer, c_int, pointer, c_int]),
    ):
        function = getattr(library, f"edgekit_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def instruction_sets(library: ctypes.CDLL) -> list[str]:
    """Those that this processor runs, fastest first."""
    names: list[str] = []
    while name := library.edgekit_instruction_set(len(names)):
        names.append(name.decode())
    return names


class Machine:
    """A pool of threads and one instruction set. EDGEKIT_ISA names a slower set than the best."""

    handle: int | None = None

    def __init__(self, threads: int, context: int) -> None:
        self.path = library_path()
        self.library = open_library(self.path)
        usable = instruction_sets(self.library)
        self.instruction_set = os.environ.get("EDGEKIT_ISA") or usable[0]
        if self.instruction_set not in usable:
            raise BackendError(f"EDGEKIT_ISA is {self.instruction_set}, but this processor runs {', '.join(usable)}.")
        self.handle = self.library.edgekit_open(usable.index(self.instruction_set), threads, context)
        if not self.handle:
            raise BackendError(f"The cpu backend cannot start {threads} threads. Ask for fewer.")

    def close(self) -> None:
        handle, self.handle = self.handle, None
        if handle:
            self.library.edgekit_close(handle)

    __del__ = close
