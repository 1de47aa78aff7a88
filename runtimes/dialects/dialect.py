"""Rewrites a graph in standard ONNX operators. A runtime's dialect adds its quantized matmul and its fused operators.

An operation without a rule here has its portable body inlined.
Norms, RoPE, routers and the residual stream are fp32. Matmuls and the cache have the interface's type.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from onnx_ir import Value

from edgekit.runtimes.dialects import attention
from edgekit.runtimes.dialects import interface as names
from edgekit.runtimes.dialects.forms import Form, float_type, router_forms
from edgekit.runtimes.dialects.inliner import inline
from edgekit.runtimes.dialects.interface import TOP_IDS, TOP_K, TOP_PROBS, Interface, graph_path
from edgekit.runtimes.dialects.mixtures import MixtureFinder
from edgekit.runtimes.dialects.network import DATA, DataFile, Network
from edgekit.runtimes.dialects.routes import Routes
from edgekit.runtimes.dialects.widening import by_inputs
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import LOGITS, NEW_STATES, POSITIONS, SELECTED, STATES, Call
from edgekit.runtimes.ir.operations import SELF_ATTENTIONS
from edgekit.runtimes.ir.operations.rowwise import GELU_BEND, GELU_SLOPE, NEVER
from edgekit.runtimes.ir.operations.vision import OFFSETS, PICTURES, m_rope_axes
from edgekit.runtimes.ir.shapes import infer_shapes
from edgekit.runtimes.ir.weights import QuantizedMatrix, Weight, as_floats

WIDE = "float32"


class Dialect(ABC):
    def __init__(self, interface: Interface, data: DataFile) -> None:
        self.interface, self.dtype, self.weights = interface, interface.dtype, interface.bundle.weights
        self.floats = float_type(interface.bundle)
        self.net = Network(interface.inputs | interface.caches, data, self.opsets)
        self._values: dict[str, Value] = {}
        self._shapes = infer_shapes(interface.graph, self.weights)
        self._widths = {name: value.width for name, value in self._shapes.items()}
        self._routes: dict[str, Routes] = {}
        self._finder = MixtureFinder(interface.graph, self.weights)
        self._summed = {
            name: each for name, each in self._finder.last_projections().items() if self._has_slots(each.call)
        }
        self._inner_values = {name for projection in self._summed.values() for name in projection.outputs}
        """Those that never exist, since one operator computes them on its way."""
        self._new_rows: dict[str, attention.NewRows] = {}
        self._records: list[Value] = []
        self._new_states: dict[str, Value] = {}
        self._tables: dict[str, tuple[Value, Value]] = {}

    @classmethod
    def write(cls, interfaces: Iterable[Interface], folder: Path) -> None:
        with (folder / DATA).open("wb") as file:
            data = DataFile(file)
            for interface in interfaces:
                graph_path(folder, interface.name).write_bytes(cls(interface, data).translate())
                interface.bundle.weight_file.release_pages()

    @property
    @abstractmethod
    def opsets(self) -> dict[str, int]: ...

    @abstractmethod
    def form_of(self, weight: Weight) -> Form: ...

    @abstractmethod
    def quantized_matmul(self, x: Value, name: str, matrices: list[QuantizedMatrix], form: Form) -> tuple[Value, int]:
        """The matrices' products, concatenated, and the number of padding columns after them."""

    @abstractmethod
    def expert_matmul(self, x: Value, slots: int, name: str, routes: Routes) -> Value:
        """From [rows, slots, inputs] to [rows, count, outputs]. One slot is the input of them all."""

    @abstractmethod
    def summed_matmul(self, x: Value, name: str, routes: Routes) -> Value:
        """From [rows, count, inputs] to the products' weighted sum, in fp32."""

    def translate(self) -> bytes:
        interface, net = self.interface, self.net
        for call in interface.calls:
            if call.output not in self._values and call.output not in self._inner_values:  # or else it is fused
                self._values[call.output] = _RULES.get(call.function, Dialect._portable)(self, call)
        results = self._top_k(net.cast(self._values[LOGITS], WIDE)) if interface.graph.vocabulary else {}
        if outputs := interface.graph.outputs:
            results[NEW_STATES] = net.op("Concat", *(self._value(output.name, WIDE) for output in outputs), axis=1)
        by_cache = {rows.cache.name: rows for rows in self._new_rows.values()}
        for name, run in interface.appended.items():
            results[name] = net.op("Concat", *(by_cache[cache.name].by_head for cache in run), axis=1)
        if self._records:
            results |= self._new_states | {names.LOG + names.NEW: net.op("Concat", *self._records, axis=1)}
        for name, port in interface.outputs.items():
            net.add_output(name, results[name], port)
        return net.serialize(interface.name, interface.description)

    def matmul(self, x: Value, name: str, matrices: list[Weight], form: Form) -> tuple[Value, int]:
        """As `quantized_matmul`, for any form."""
        if form.element.is_coded:
            quantized = [matrix for matrix in matrices if isinstance(matrix, QuantizedMatrix)]
            return self.quantized_matmul(x, name, quantized, form)
        dtype, shape = form.element.dtype, (matrices[0].shape[1], sum(matrix.shape[0] for matrix in matrices))
        blocks = (np.hstack([as_floats(part).astype(dtype).T for part in parts]) for parts in by_inputs(matrices))
        return self.net.op("MatMul", x, self.net.stored(name, dtype, shape, blocks)), 0

    def expert_sum(self, call: Call) -> Value:
        net, routes = self.net, self._routes_of(call.inputs[1])
        if not (down := self._summed.get(call.output)):
            return routes.summed(net.reshape(self._value(call.inputs[0]), 0, routes.count, self._widths[call.output]))
        x = net.reshape(
            self._value(down.call.inputs[0], self.dtype), 0, routes.count, self.weights[down.matrix].shape[1]
        )
        y = self.summed_matmul(x, down.matrix, routes)
        return net.op("Add", y, routes.summed(routes.looked_up(as_floats(self.weights[down.bias])))) if down.bias else y

    def with_offsets(self, y: Value, x: Value, name: str, offsets: Array, group_size: int) -> Value:
        """Adds the product of the sums of `x` in each group with these, which are [groups, outputs]."""
        net, dtype = self.net, offsets.dtype.name
        by_group = net.reshape(net.cast(x, dtype), -1, len(offsets), group_size)
        sums = net.op("ReduceSum", by_group, net.integers(2), keepdims=0)
        added = net.op("MatMul", sums, net.stored(f"{name}.offsets", dtype, offsets.shape, [offsets]))
        return net.op("Add", y, net.cast(added, self.dtype))

    def norm(self, x: Value, weight: Value, epsilon: float) -> Value:
        """RMSNorm over the last axis."""
        net = self.net
        mean = net.op("ReduceMean", net.op("Mul", x, x), net.integers(-1))
        root = net.op("Sqrt", net.op("Add", mean, net.constant(np.array(epsilon, WIDE))))
        return net.op("Mul", net.op("Div", x, root), weight)

    def silu(self, x: Value) -> Value:
        return self.net.op("Mul", x, self.net.op("Sigmoid", x))

    def rotary(self, x: Value, width: int, table: str, frequencies: Array) -> Value:
        if table not in self._tables:
            self._add_table(table, frequencies)
        return self._turned(x, width, len(frequencies), *self._tables[table])

    def full_attention(self, inputs: list[Value], heads: int, size: int, scale: float) -> Value:
        """In the pattern that TensorRT fuses."""
        net = self.net
        queries, keys, values = (net.reshape(x, 1, -1, heads, size) for x in inputs)
        queries = net.op(
            "Mul", net.op("Transpose", queries, perm=[0, 2, 1, 3]), net.constant(np.array(scale, self.dtype))
        )
        weights = net.op("Softmax", net.op("MatMul", queries, net.op("Transpose", keys, perm=[0, 2, 3, 1])), axis=3)
        mixed = net.op("MatMul", weights, net.op("Transpose", values, perm=[0, 2, 1, 3]))
        return net.reshape(net.op("Transpose", mixed, perm=[0, 2, 1, 3]), -1, heads * size)

    def _add_table(self, name: str, frequencies: Array, offsets: Value | None = None) -> None:
        net = self.net
        steps = net.reshape(net.cast(net.inputs[POSITIONS], WIDE), -1, 1, 1)
        angles = net.op("Mul", net.op("Add", steps, offsets) if offsets else steps, net.constant(frequencies))
        self._tables[name] = net.op("Cos", angles), net.op("Sin", angles)

    def _turned(self, x: Value, width: int, half: int, cos: Value, sin: Value) -> Value:
        net = self.net
        heads = net.reshape(net.cast(x, WIDE), -1, width // (2 * half), 2 * half)
        front, back = net.slice(heads, 2, 0, half), net.slice(heads, 2, half, 2 * half)
        new_front = net.op("Sub", net.op("Mul", front, cos), net.op("Mul", back, sin))
        new_back = net.op("Add", net.op("Mul", back, cos), net.op("Mul", front, sin))
        return net.reshape(net.op("Concat", new_front, new_back, axis=2), -1, width)

    def _value(self, name: str, dtype: str | None = None) -> Value:
        if name in self._values:
            return self.net.cast(self._values[name], dtype) if dtype else self._values[name]
        return self.net.constant(as_floats(self.weights[name]).astype(dtype or WIDE))

    def _has_slots(self, call: Call) -> bool:
        return bool(self._widths[call.inputs[0]] == call.attributes["count"] * self.weights[call.inputs[1]].shape[1])

    def _routes_of(self, name: str) -> Routes:
        if name not in self._routes:
            self._routes[name] = Routes(
                self.net, self._values[name], self._shapes[name].experts, self._widths[name] // 2
            )
        return self._routes[name]

    def _portable(self, call: Call) -> Value:
        inputs = self.net.inputs
        return inline(self.net, call, [inputs[x] if x in inputs else self._value(x, WIDE) for x in call.inputs])[0]

    def _recurrent(self, call: Call) -> Value:
        """The portable body, on this layer's columns of the one log that all layers share."""
        net, states, (*operands, _, rows) = self.net, self.interface.graph.recurrent, call.inputs
        *earlier, state = states[: len(self._records) + 1]
        start, width = sum(each.record_bytes for each in earlier) // 4, state.record_bytes // 4
        log = net.reshape(net.slice(net.inputs[names.LOG], 1, start, start + width), -1, *state.record_shape)
        inputs = [*(self._value(x, WIDE) for x in operands), net.inputs[state.name], log, net.inputs[rows]]
        y, self._new_states[state.name + names.NEW], records = inline(net, call, inputs)
        self._records.append(net.reshape(records, -1, width))
        return y

    def _linear(self, call: Call) -> Value:
        """Fuses the matmuls that share an input and a form, such as those of Q, K and V, into one."""
        net = self.net
        readers = (
            each for each in self.interface.calls if (each.function, each.inputs[0]) == ("Linear", call.inputs[0])
        )
        kinds = [(each, self._kind(each.inputs[1])) for each in readers]
        form, _ = kind = next(kind for each, kind in kinds if each is call)
        siblings = [each for each, other in kinds if other == kind]
        name, matrices = "+".join(each.inputs[1] for each in siblings), [self.weights[s.inputs[1]] for s in siblings]
        widths = [matrix.shape[0] for matrix in matrices]
        x = self._value(call.inputs[0], self.dtype if form.element.is_coded else form.element.dtype)
        y, padding = self.matmul(x, name, matrices, form)
        if padding or (len(widths) != 3 and len(set(widths)) > 1):  # ONNX Runtime cannot always capture such a Split
            parts = [net.slice(y, 1, end - width, end) for width, end in zip(widths, accumulate(widths), strict=True)]
        else:
            parts = net.ops("Split", (y, net.integers(*widths)), len(widths), axis=1) if len(widths) > 1 else [y]
        self._values.update(zip((sibling.output for sibling in siblings), parts, strict=True))
        return self._values[call.output]

    def _kind(self, name: str) -> tuple[Form, int]:
        """A matrix's form and, since a second product sums the inputs by those, its own groups' size."""
        form = router_forms(self.interface.graph).get(name) or self.form_of(self.weights[name])
        return form, WeightFormat.of(self.weights[name]).group_size if form.offset_type else 0

    def _expert_linear(self, call: Call) -> Value:
        x, name, routes = call.inputs
        slots = self._widths[x] // (inputs := self.weights[name].shape[1])
        by_slot = self.net.reshape(self._value(x, self.dtype), 0, slots, inputs)
        y = self.expert_matmul(by_slot, slots, name, self._routes_of(routes))
        return self.net.reshape(y, 0, self._widths[call.output])

    def _expert_bias(self, call: Call) -> Value:
        by_slot = self._routes_of(call.inputs[0]).looked_up(as_floats(self.weights[call.inputs[1]]))
        return self.net.reshape(by_slot, 0, self._widths[call.output])

    def _norm(self, call: Call) -> Value:
        x, weight = self._value(call.inputs[0], WIDE), self._value(call.inputs[1])
        run, width = self.weights[call.inputs[1]].shape[0], self._widths[call.output]
        if run == width:
            return self.norm(x, weight, call.attributes["epsilon"])
        by_head = self.norm(self.net.reshape(x, -1, width // run, run), weight, call.attributes["epsilon"])
        return self.net.reshape(by_head, -1, width)

    def _binary(self, call: Call, kind: str, **attributes: Any) -> Value:
        """A binary operator in the wider activation's type, so the residual stays fp32. Constants are cast to it."""
        types = [self._values[name].dtype for name in call.inputs if name in self._values]
        dtype = WIDE if any(each and each.bitwidth == 32 for each in types) else self.dtype
        return self.net.op(kind, *(self._value(name, dtype) for name in call.inputs), **attributes)

    def _gelu(self, call: Call) -> Value:
        net, x = self.net, self._value(call.inputs[0], WIDE)
        slope, bend = (net.constant(np.array(factor, WIDE)) for factor in (GELU_SLOPE, GELU_SLOPE * GELU_BEND))
        bent = net.op("Mul", x, net.op("Add", net.op("Mul", net.op("Mul", x, x), bend), slope))
        return net.op("Mul", x, net.op("Sigmoid", bent))

    def _columns(self, call: Call) -> Value:
        start, (source,) = int(call.attributes["start"]), call.inputs
        return self.net.slice(
            self._values.get(source) or self.net.inputs[STATES], 1, start, start + self._widths[call.output]
        )

    def _spread(self, call: Call) -> Value:
        net, places = self.net, as_floats(self.weights[call.inputs[1]]).astype(np.int64)
        gathered = net.op("Gather", self._value(call.inputs[0], WIDE), net.constant(places.clip(0)), axis=1)
        return net.op("Add", gathered, net.constant(np.where(places < 0, NEVER, 0).astype(WIDE)))

    def _rotary(self, call: Call) -> Value:
        x, _, table = call.inputs
        return self.rotary(self._values[x], self._widths[x], table, as_floats(self.weights[table]))

    def _m_rope(self, call: Call) -> Value:
        net, (x, _, table, _), sections = self.net, call.inputs, call.attributes
        name, frequencies = f"{table}/{sections}", as_floats(self.weights[table])
        if name not in self._tables:
            axes = m_rope_axes(len(frequencies), int(sections["heights"]), int(sections["widths"]))
            offsets = net.op("Gather", net.inputs[PICTURES], net.constant(OFFSETS + np.array([axes], np.int64)), axis=1)
            self._add_table(name, frequencies, offsets)
        return self._turned(self._values[x], self._widths[x], len(frequencies), *self._tables[name])

    def _apply_rotary(self, call: Call) -> Value:
        net, (x, table) = self.net, call.inputs
        half = self._widths[table] // 2
        if table not in self._tables:
            rows = net.reshape(self._value(table, WIDE), -1, 1, 2 * half)
            self._tables[table] = net.slice(rows, 2, 0, half), net.slice(rows, 2, half, 2 * half)
        return self._turned(self._values[x], self._widths[x], half, *self._tables[table])

    def _add_picture(self, call: Call) -> Value:
        net, x, start = self.net, self._value(call.inputs[0], WIDE), int(call.attributes["start"])
        if call.attributes["replaces"]:
            x = net.op("Sub", x, net.op("Mul", x, net.slice(net.inputs[PICTURES], 1, 0, 1)))
        return net.op("Add", x, net.slice(net.inputs[PICTURES], 1, start, start + self._widths[call.output]))

    def _clamp(self, call: Call) -> Value:
        low, high = (self.net.constant(np.array(bound, WIDE)) for bound in as_floats(self.weights[call.inputs[1]]))
        return self.net.op("Min", self.net.op("Max", self._value(call.inputs[0], WIDE), low), high)

    def _full_attention(self, call: Call) -> Value:
        inputs, size = [self._value(x, self.dtype) for x in call.inputs], int(call.attributes["head_size"])
        return self.full_attention(inputs, self._widths[call.output] // size, size, call.attributes["scale"])

    def _cache_write(self, call: Call) -> Value:
        cache = next(cache for cache in self.interface.graph.caches if cache.name == call.inputs[1])
        rows = self._new_rows[call.output] = attention.NewRows(self.net, cache, self._value(call.inputs[0], self.dtype))
        return rows.flat

    def _attention(self, call: Call) -> Value:
        queries, keys, values = call.inputs[0], self._new_rows[call.inputs[1]], self._new_rows[call.inputs[2]]
        heads = self._widths[queries] // keys.cache.head_size
        scale, cap = call.attributes["scale"], call.attributes["cap"]
        mask, sinks = self.interface.mask_of(call), as_floats(self.weights[call.inputs[6]]) if call.inputs[6:] else None
        layer = attention.Layer(self._values[queries], heads, keys, values, mask, scale, cap, sinks)
        return attention.FORMS[self.interface.form_of(keys.cache)](self.net, self.interface, layer)

    def _cross_attention(self, call: Call) -> Value:
        heads = self._widths[call.output] // self.interface.caches_of(call)[0].head_size
        return attention.crossing(self.net, self.interface, self._values[call.inputs[0]], heads, call)

    def _top_k(self, logits: Value) -> dict[str, Value]:
        """Top-k tokens and probabilities, so that a round copies the logits to the host only to sample from them."""
        net, count = self.net, min(TOP_K, self.interface.graph.vocabulary)
        top, best = net.ops("TopK", (logits, net.integers(count)), 2, axis=1)
        if ids := self.interface.token_ids:
            best.type = None  # the runtime infers it
            best = net.op("Gather", net.integers(*ids), best)
        peak = net.slice(top, 1, 0, 1)
        total = net.op("ReduceSum", net.op("Exp", net.op("Sub", logits, peak)), net.integers(1))
        return {LOGITS: logits, TOP_IDS: best, TOP_PROBS: net.op("Div", net.op("Exp", net.op("Sub", top, peak)), total)}


_RULES: dict[str, Callable[[Dialect, Call], Value]] = {
    **dict.fromkeys(("Embed", "MappedEmbed"), lambda self, call: self.net.inputs[names.embedded_input(call)]),
    "Linear": Dialect._linear,
    "ExpertLinear": Dialect._expert_linear,
    "ExpertBias": Dialect._expert_bias,
    "ExpertSum": lambda self, call: self.expert_sum(call),
    "Norm": Dialect._norm,
    "Silu": lambda self, call: self.silu(self._value(call.inputs[0])),
    "Gelu": Dialect._gelu,
    "Multiply": lambda self, call: self._binary(call, "Mul"),
    "Add": lambda self, call: self._binary(call, "Add"),
    "Concatenate": lambda self, call: self._binary(call, "Concat", axis=1),
    "GatherRows": lambda self, call: self.net.op("Gather", self._value(call.inputs[0]), self.net.inputs[SELECTED]),
    "Columns": Dialect._columns,
    "Span": Dialect._columns,
    "Spread": Dialect._spread,
    "Shortlist": lambda self, call: self._values[call.inputs[0]],
    "Rotary": Dialect._rotary,
    "MRope": Dialect._m_rope,
    "ApplyRotary": Dialect._apply_rotary,
    "AddPicture": Dialect._add_picture,
    "Clamp": Dialect._clamp,
    "FullAttention": Dialect._full_attention,
    "CacheWrite": Dialect._cache_write,
    **dict.fromkeys(SELF_ATTENTIONS, Dialect._attention),
    "CrossAttention": Dialect._cross_attention,
    **dict.fromkeys(("Convolution", "DeltaNet", "Mamba2"), Dialect._recurrent),
}
