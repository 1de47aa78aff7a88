"""The kernels of one device, compiled and loaded when first asked for."""

from typing import Any

from edgekit.runtimes.backends.cuda.compiler import Compiler, Variant
from edgekit.runtimes.backends.cuda.device import Device

ROWS, MEMORY, RANK, SAMPLE = (Variant(f"{name}.cu") for name in ("rows", "memory", "rank", "sample"))


def blocks_for(count: int, size: int) -> int:
    return -(-count // size)


def threads_for(count: int, most: int = 1024) -> int:
    """Whole warps, with a thread for each of `count` if there can be as many."""
    return min(most, blocks_for(count, 32) * 32)


class Kernels:
    def __init__(self, device: Device, compiler: Compiler) -> None:
        self.device = device
        self._compiler = compiler
        self._modules: dict[Variant, Any] = {}
        self._functions: dict[tuple[Variant, str], Any] = {}

    def get(self, variant: Variant, name: str = "") -> Any:
        """Without a name, the kernel that is called like its file."""
        if variant not in self._modules:
            self._modules[variant] = self.device.load_module(self._compiler.cubin(variant))
        if (variant, name) not in self._functions:
            module = self._modules[variant]
            self._functions[variant, name] = self.device.function(module, name or variant.file.removesuffix(".cu"))
        return self._functions[variant, name]
