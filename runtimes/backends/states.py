"""Hidden states on their way from the target to a drafter, or from one draft level to the next."""

from abc import ABC, abstractmethod

import numpy as np

from edgekit.runtimes.ir.elements import Array


class States(ABC):
    """A buffer of fp32 hidden states that one run writes and another reads, without leaving the device."""

    address: int

    def __init__(self, rows: int, width: int) -> None:
        self.rows, self.width = rows, width

    @abstractmethod
    def read(self, rows: list[int]) -> Array:
        """Copies these rows to the host."""


class HostStates(States):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__(rows, width)
        self.floats = np.zeros((rows, width), np.float32)
        self.address = self.floats.ctypes.data

    def read(self, rows: list[int]) -> Array:
        return self.floats[rows]
