"""The pre-norm decoder. The families differ only in these settings."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.graph_builder import GraphBuilder
from edgekit.exporters.architectures.layer_types import MOST_LAYERS
from edgekit.exporters.architectures.mixers import Mixer
from edgekit.exporters.architectures.mixture import Mixture
from edgekit.exporters.architectures.per_layer_inputs import PerLayerInputs
from edgekit.exporters.architectures.rope import IS_LONG, ORIGINAL, PARTIAL, Rope, inv_freq, rope_settings, score_gain
from edgekit.exporters.architectures.storage import Storage
from edgekit.exporters.model import Model
from edgekit.exporters.sources.checkpoint import Tensors
from edgekit.exporters.sources.config import Config
from edgekit.runtimes.ir.cache_kinds import KEYS, VALUES
from edgekit.runtimes.ir.graph import POSITIONS, TARGET

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"
_ACTIVATIONS = {"silu": "Silu", "swish": "Silu", "gelu_pytorch_tanh": "Gelu", "gelu_new": "Gelu"}
_ACTIVATIONS |= {"relu2": "SquaredRelu"}


def check_heads(heads: int, kv_heads: int, head_size: int) -> None:
    if heads % kv_heads or head_size % 2:
        raise CheckpointError(f"{heads} heads of size {head_size} cannot share {kv_heads} key heads with RoPE.")


@dataclass(frozen=True)
class Decoder:
    vocabulary: int
    hidden: int
    intermediate: int
    """0 in a layer without an MLP. In a mixture, that is the shared expert."""
    heads: int
    """0 in a layer that has only an MLP."""
    kv_heads: int
    head_size: int
    epsilon: float
    max_context: int
    tied: bool
    rope: Rope
    windows: tuple[int, ...]
    """Each layer's sliding window, or 0 for full attention."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    weightless_norms: bool = False
    """Whether embeddings, queries and keys get an RMS norm that has no weight."""
    gated_attention: bool = False
    """Whether attention's output is multiplied by a sigmoid gate (Qiu et al., 2025)."""
    has_sinks: bool = False
    gate_bias: bool = False
    gates_whole_heads: bool = False
    value_norms: bool = False
    keys_as_values: bool = False
    """Whether the keys' projection serves for the values too."""
    lender: str = ""
    """The earlier layer whose keys and values this one reads, if it has none of its own."""
    borrowed: tuple[str, ...] = ()
    """The target's caches of keys and values that this layer of a drafter attends to, if it has none of its own."""
    mixers: tuple[Mixer | None, ...] = ()
    """Each layer's recurrent mixer, or None for attention. Empty if all have attention."""
    mixture: Mixture | None = None
    gated_mlp: bool = True
    mlp_headroom: float = 1.0
    """How much smaller `storage` has made the MLP's output, which an output norm undoes."""
    per_layer_inputs: PerLayerInputs | None = None
    layer_scalars: bool = False
    """Whether each layer ends by scaling the residual stream."""
    output_norms: bool = False
    """Whether each sublayer's output is normalised too."""
    output_epsilon: float | None = None
    ropes: tuple[Rope | None, ...] = ()
    """Each layer's RoPE settings, or None for no RoPE. Empty if all use `rope`."""
    activation: str = "Silu"
    embedding_scale: float = 1.0
    stream_scale: float = 1.0
    """How much larger the residual stream is than in the checkpoint's own code."""
    attention_scale: float | None = None
    query_growth: tuple[float, int] | None = None
    """The beta and the period of PositionScale, if queries get it."""
    attention_cap: float = 0.0
    logit_cap: float = 0.0
    at_layer: Callable[["Decoder", int], "Decoder"] = field(default=lambda layer, index: layer, repr=False)
    """Changes any other settings that differ by layer."""
    around: Callable[[GraphBuilder, str, str], tuple[str, Callable[[str], str]]] = field(
        default=lambda net, x, module: (x, lambda y: y), repr=False
    )
    """Changes a sublayer's normed input, and gives the change to its output, as DFlash2's convolutions do."""
    storage: Storage = field(default_factory=Storage)
    ignored: tuple[str, ...] = ()
    """The starts of the names of tensors that a checkpoint may hold, and that nothing reads."""

    @classmethod
    def read(
        cls, config: Config, *, max_context: int, kv_heads: int = 0, head_size: int = 0, partial_rope: bool = False
    ) -> "Decoder":
        """Reads the settings that all families share. The sizes given are the family's defaults for absent keys."""
        if (activation := str(config.values.get("hidden_act", "silu"))) not in _ACTIVATIONS:
            raise CheckpointError(
                f"The activation {activation!r} is not supported. These are: {', '.join(_ACTIVATIONS)}."
            )
        rope = rope_settings(config, max_context := config.integer("max_position_embeddings", max_context))
        if PARTIAL in rope and not partial_rope:
            raise CheckpointError(f"RoPE on a part of each head ({PARTIAL}) is not supported in this family.")
        if rope["rope_type"] == "yarn":  # people add it to a config and leave the length as it was
            max_context = max(max_context, int(min(rope[ORIGINAL] * rope["factor"], 2**31 - 1)))
        if (layers := config.integer("num_hidden_layers")) > MOST_LAYERS:
            raise CheckpointError(f"In config.json, num_hidden_layers is {layers}, and the limit is {MOST_LAYERS}.")
        hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        if "num_key_value_heads" in config.values or not kv_heads:  # null means one for each head
            kv_heads = config.integer("num_key_value_heads", heads)
        head_size = config.integer("head_dim", head_size or hidden // heads)
        check_heads(heads, kv_heads, head_size)
        return cls(
            vocabulary=config.integer("vocab_size"),
            hidden=hidden,
            intermediate=config.integer("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            epsilon=config.number("rms_norm_eps", 1e-6),
            max_context=max_context,
            tied=config.flag("tie_word_embeddings", False),
            rope=rope,
            windows=(0,) * layers,
            activation=_ACTIVATIONS[activation],
        )

    def for_context(self, context: int | None) -> "Decoder":
        """Picks LongRoPE's short or long factors. A bundle takes one set, so that its KV cache stays valid."""
        if self.rope["rope_type"] != "longrope":
            return self
        if context and context > self.rope[ORIGINAL]:
            return replace(self, rope=self.rope | {IS_LONG: True})
        return replace(self, max_context=min(self.max_context, self.rope[ORIGINAL]))

    @property
    def layers(self) -> list["Decoder"]:
        """Each layer, as a decoder of that one alone."""
        ropes, mixers = self.ropes or [self.rope] * len(self.windows), self.mixers or [None] * len(self.windows)
        own = enumerate(zip(self.windows, ropes, mixers, strict=True))
        return [self.at_layer(replace(self, windows=(w,), ropes=(r,), mixers=(m,)), at) for at, (w, r, m) in own]

    @property
    def routers(self) -> frozenset[str]:
        """The names of the routers' matrices. They stay in floats, where rounded inputs could change the choice."""
        mixtures = enumerate(layer.mixture for layer in self.layers)
        return frozenset(f"model.layers.{at}.{each.router.name}.weight" for at, each in mixtures if each)

    def build(self, checkpoint: Tensors, prefix: str = "") -> Model:
        net, side_path = GraphBuilder(checkpoint, prefix, self.storage), self.per_layer_inputs
        x = net.embed(_EMBEDDING, self.vocabulary, self.hidden)
        side_inputs = side_path.embed(net, x, self.vocabulary, self.epsilon) if side_path else ""
        x = net.scale(x, self.embedding_scale)
        x = net.weightless_norm(x, self.epsilon, self.hidden) if self.weightless_norms else x
        net.end_block("embedding", 0)
        for index, layer in enumerate(self.layers):
            x = layer._blocks(net, x, index, side_inputs)
        x = net.norm(net.gather_rows(x), "model.norm", self.epsilon)
        logits = net.linear(x, _EMBEDDING if self._shares_head(checkpoint) else _HEAD, self.vocabulary)
        logits = net.call("Softcap", logits, cap=self.logit_cap) if self.logit_cap else logits
        net.end_block("head", len(self.windows))
        graph = net.finish(logits).with_rings()
        checkpoint.check_all_used()
        rope = {key: value for key, value in self.rope.items() if not isinstance(value, list)}
        facts = {"layers": len(self.windows), "rope": rope}
        facts |= {"stream_scale": self.stream_scale} if self.stream_scale != 1 else {}
        return Model({TARGET: graph}, net.weights, self.max_context, facts)

    def layer(
        self, net: GraphBuilder, x: str, module: str, window: int = 0, normed: str = "", bidirectional: bool = False
    ) -> str:
        """Adds one decoder layer to a draft head. `normed` is attention's input, if that is not the norm of `x`."""
        x = self._attention(net, x, module, window, normed, bidirectional) if self.heads else x
        return self._layer_scalar(net, self._feed_forward(net, x, module), module) if self._feeds_forward else x

    def project_heads(self, net: GraphBuilder, x: str, layer: str, kinds: str = "qkv") -> list[str]:
        """Projects `x` to queries, keys and values, and caches the last two. `kinds` may be "q" or "kv"."""
        size, module = self.head_size, f"{layer}.self_attn"
        counts = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        projected = kinds.replace("v", "") if self.keys_as_values else kinds
        heads = {kind: net.linear(x, f"{module}.{kind}_proj", counts[kind] * size) for kind in projected}
        values = ""
        for kind in projected:  # after all the matmuls, which can then be fused
            if self.qkv_bias:
                heads[kind] = net.add_bias(heads[kind], f"{module}.{kind}_proj")
            values = heads[kind]
            if self.head_norms and kind != "v":
                heads[kind] = net.norm(heads[kind], f"{module}.{kind}_norm", self.epsilon, size)
            if self.weightless_norms and kind != "v":
                heads[kind] = net.weightless_norm(heads[kind], self.epsilon, size)
            if self.query_growth and kind == "q":
                beta, period = self.query_growth
                heads[kind] = net.call("PositionScale", heads[kind], POSITIONS, beta=beta, period=period)
            if self._own_rope and kind != "v":
                heads[kind] = net.rotary(heads[kind], inv_freq(self._own_rope, size))
        if "v" in kinds:
            values = net.weightless_norm(values, self.epsilon, size) if self.value_norms else values
            heads["k"] = net.cache_write(heads["k"], module + KEYS, size)
            heads["v"] = net.cache_write(values, module + VALUES, size)
        return list(heads.values())

    def _blocks(self, net: GraphBuilder, x: str, index: int, side_inputs: str) -> str:
        module, (mixer,) = f"model.layers.{index}", self.mixers
        if mixer:
            y = mixer.build(net, net.norm(x, f"{module}.input_layernorm", self.epsilon), module)
            x = self._add_output(net, x, y, f"{module}.post_attention_layernorm")
            net.end_block("recurrent", index, is_linear=False)
        elif self.heads:
            x = self._attention(net, x, module, self.windows[0])
            net.end_block(
                "attention", index, not (self.value_norms or (self.gated_attention and self.gates_whole_heads))
            )
        if self._feeds_forward:
            x = self._feed_forward(net, x, module)
            x = x if self.per_layer_inputs else self._layer_scalar(net, x, module)
            net.end_block("experts" if self.mixture else "mlp", index, self.gated_mlp and not self.mixture)
        if self.per_layer_inputs:
            x = self.per_layer_inputs.add_to(net, x, side_inputs, index, self.activation, self.epsilon)
            x = self._layer_scalar(net, x, module)
            net.end_block("per_layer_input", index, is_linear=False)
        return x

    def _layer_scalar(self, net: GraphBuilder, x: str, module: str) -> str:
        if not self.layer_scalars:
            return x
        return net.call(
            "Multiply", x, net.derived(f"{module}.layer_scalar", (1,), self.hidden, lambda one: one.repeat(self.hidden))
        )

    @property
    def _own_rope(self) -> Rope | None:
        return self.ropes[0] if self.ropes else self.rope

    @property
    def _feeds_forward(self) -> bool:
        return bool(self.intermediate or self.mixture)

    @property
    def _mlp_norm(self) -> str:
        return "pre_feedforward_layernorm" if self.output_norms else "post_attention_layernorm"

    def _attention(
        self, net: GraphBuilder, x: str, module: str, window: int, normed: str = "", bidirectional: bool = False
    ) -> str:
        normed = normed or net.norm(x, f"{module}.input_layernorm", self.epsilon)
        normed, finish = self.around(net, normed, f"{module}.attention_conv")
        gates = self.heads * (1 if self.gates_whole_heads else self.head_size)
        gate = self.gated_attention and net.linear(normed, f"{module}.self_attn.gate_proj", gates, self.gate_bias)
        heads = self.project_heads(net, normed, module, "q" if self.lender or self.borrowed else "qkv")
        heads += [net.cached(f"{self.lender}.self_attn{kind}") for kind in (KEYS, VALUES) if self.lender]
        scale = (self.attention_scale or self.head_size**-0.5) * (score_gain(self._own_rope) if self._own_rope else 1)
        if self.borrowed:
            y = net.call("CrossAttention", *heads, *self.borrowed, scale=scale, window=window)
        else:
            sinks = net.weight(f"{module}.self_attn.sinks", self.heads) if self.has_sinks else ""
            y = net.attention(heads, scale, self.attention_cap, window, bidirectional, sinks)
        if gate:
            gate = net.spread(gate, np.arange(gates).repeat(self.head_size)) if self.gates_whole_heads else gate
            y = net.call("SigmoidGate", y, gate)
        y = net.linear(y, f"{module}.self_attn.o_proj", self.hidden, self.output_bias)
        return self._add_output(net, x, finish(y), f"{module}.post_attention_layernorm")

    def _feed_forward(self, net: GraphBuilder, x: str, module: str) -> str:
        normed, finish = self.around(net, net.norm(x, f"{module}.{self._mlp_norm}", self.epsilon), f"{module}.mlp_conv")
        output_norm = f"{module}.post_feedforward_layernorm"
        if self.mixture:
            return self._add_output(net, x, finish(self._experts(self.mixture, net, x, normed, module)), output_norm)
        return self._add_output(net, x, finish(self._mlp(net, normed, f"{module}.mlp")), output_norm, self.mlp_headroom)

    def _mlp(self, net: GraphBuilder, x: str, module: str) -> str:
        names = ["gate_proj"] * self.gated_mlp + ["up_proj"]
        *gate, up = (net.linear(x, f"{module}.{name}", self.intermediate, self.mlp_bias) for name in names)
        y = net.gate(up, gate[0], self.activation) if gate else net.call(self.activation, up)
        return net.linear(y, f"{module}.down_proj", self.hidden, self.mlp_bias)

    def _experts(self, mixture: Mixture, net: GraphBuilder, x: str, normed: str, module: str) -> str:
        """The shared expert follows the routed ones directly, so that a GPU runs it while they run on the CPU."""
        routing = inputs = normed
        if mixture.has_own_norms:
            routing = net.call("Norm", x, net.weight(f"{module}.router.scale", self.hidden), epsilon=self.epsilon)
            inputs = net.norm(x, f"{module}.pre_feedforward_layernorm_2", self.epsilon)
        routes = mixture.router.build(net, routing, module)
        if mixture.latent:
            inputs = net.linear(inputs, f"{module}.mixer.fc1_latent_proj", mixture.latent, self.mlp_bias)
        routed = mixture.routed(net, inputs, routes, module, self.activation, self.gated_mlp)
        if not mixture.shared:
            return routed
        gate = mixture.shared_gate and net.linear(normed, f"{module}.{mixture.shared_gate}", 1)
        shared = self._mlp(net, normed, f"{module}.{mixture.shared}")
        if gate:
            shared = net.call("SigmoidGate", shared, net.spread(gate, np.zeros(self.hidden)))
        if mixture.latent:
            routed = net.linear(routed, f"{module}.mixer.fc2_latent_proj", self.hidden, self.mlp_bias)
        if mixture.has_own_norms:
            shared = net.norm(shared, f"{module}.post_feedforward_layernorm_1", self.epsilon / self.mlp_headroom**2)
            routed = net.norm(routed, f"{module}.post_feedforward_layernorm_2", self.epsilon)
        return net.add(shared, routed)

    def _add_output(self, net: GraphBuilder, x: str, y: str, norm: str, headroom: float = 1.0) -> str:
        epsilon = (self.output_epsilon or self.epsilon) / headroom**2
        return net.add(x, net.norm(y, norm, epsilon) if self.output_norms else y)

    def _shares_head(self, checkpoint: Tensors) -> bool:
        """Whether the LM head is the embedding. As in transformers, a tied head that is stored and differs wins."""
        if not self.tied or f"{_HEAD}.weight" not in checkpoint:
            return self.tied
        pair = [checkpoint.take(f"{name}.weight", self.vocabulary, self.hidden) for name in (_EMBEDDING, _HEAD)]
        return all(map(np.array_equal, pair[0].blocks(1024), pair[1].blocks(1024)))
