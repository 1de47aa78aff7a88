"""A router's choice in standard operators. None computes on shapes, and all take a tensor without rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from onnx_ir import Value

from edgekit.runtimes.dialects.network import Network
from edgekit.runtimes.ir.elements import Array


@dataclass(frozen=True)
class Routes:
    net: Network
    value: Value
    """The router's output, in fp32."""
    experts: int
    count: int

    def of_rows(self, start: int, stop: int) -> "Routes":
        return replace(self, value=self.net.slice(self.value, 0, start, stop))

    @cached_property
    def ids(self) -> Value:
        """int64 [rows, count]."""
        return self.net.cast(self.net.slice(self.value, 1, 0, self.count), "int64")

    @cached_property
    def weights(self) -> Value:
        """[rows, count, 1]."""
        return self.net.reshape(self.net.slice(self.value, 1, self.count, 2 * self.count), 0, self.count, 1)

    @cached_property
    def one_hot(self) -> Value:
        """[rows, count, experts]."""
        net, ids = self.net, self.net.reshape(self.ids, 0, self.count, 1)
        return net.cast(net.op("Equal", ids, net.integers(*range(self.experts)), dtype="bool"), "float32")

    @cached_property
    def weights_by_expert(self) -> Value:
        """[rows, experts], with zeros for those that are not chosen."""
        return self.summed(self.one_hot)

    def looked_up(self, table: Array) -> Value:
        """[rows, count, width]: each slot's expert's part of a vector."""
        return self.net.op("Gather", self.net.constant(table.reshape(self.experts, -1)), self.ids)

    def picked(self, by_expert: Value, width: int) -> Value:
        """From [rows, experts, width] to [rows, count, width]. An overflow in an expert that is left out is lost."""
        net, ids = self.net, self.net.reshape(self.ids, 0, self.count, 1)
        places = net.op("Add", ids, net.constant(np.zeros(width, np.int64)))
        return net.op("GatherElements", by_expert, places, axis=1)

    def placed(self, slots: Value, dtype: str) -> Value:
        """The reverse, with zeros for the experts that are not chosen."""
        places = self.net.op("Transpose", self.net.cast(self.one_hot, dtype), perm=[0, 2, 1])
        return self.net.op("MatMul", places, self.net.cast(slots, dtype))

    def weighted(self, slots: Value) -> Value:
        return self.net.op("Mul", self.net.cast(slots, "float32"), self.weights)

    def summed(self, slots: Value) -> Value:
        """From [rows, count, width] to their weighted sum, in fp32."""
        return self.net.op("ReduceSum", self.weighted(slots), self.net.integers(1), keepdims=0)
