"""The pre-norm decoder with a gated MLP. The families differ only in these settings."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.builder import GraphBuilder
from edgekit.exporters.checkpoint import Checkpoint
from edgekit.exporters.config import Config
from edgekit.exporters.model import Model
from edgekit.exporters.rope import rope_frequencies, rope_settings
from edgekit.runtimes.bundle.graph import TARGET

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True)
class Decoder:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    max_context: int
    tied: bool
    rope: dict[str, Any]
    windows: tuple[int, ...]
    """One for each layer; 0 sees everything."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False

    @classmethod
    def read(
        cls, config: Config, *, max_context: int, kv_heads: int | None = None, head_size: int | None = None
    ) -> "Decoder":
        """The keywords are the family's defaults for keys that are absent."""
        if (activation := config.values.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise CheckpointError(f"The activation {activation!r} is not supported. Only silu is.")
        hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        if "num_key_value_heads" in config.values or kv_heads is None:  # null means one for each head
            kv_heads = config.integer("num_key_value_heads", heads)
        head_size = config.integer("head_dim", head_size or hidden // heads)
        if heads % kv_heads or head_size % 2:
            raise CheckpointError(f"{heads} heads of size {head_size} cannot share {kv_heads} key heads with RoPE.")
        return cls(
            vocabulary=config.integer("vocab_size"),
            hidden=hidden,
            intermediate=config.integer("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            epsilon=config.number("rms_norm_eps", 1e-6),
            max_context=config.integer("max_position_embeddings", max_context),
            tied=config.flag("tie_word_embeddings", False),
            rope=rope_settings(config),
            windows=(0,) * config.integer("num_hidden_layers"),
        )

    def build(self, checkpoint: Checkpoint) -> Model:
        net = GraphBuilder(checkpoint)
        x = net.embed(_EMBEDDING, self.vocabulary, self.hidden)
        for index, window in enumerate(self.windows):
            layer = f"model.layers.{index}"
            normed = net.norm(x, f"{layer}.input_layernorm", self.epsilon)
            x = net.add(x, self._attention(net, normed, f"{layer}.self_attn", window))
            normed = net.norm(x, f"{layer}.post_attention_layernorm", self.epsilon)
            x = net.add(x, self._mlp(net, normed, f"{layer}.mlp"))
        x = net.norm(net.gather_rows(x), "model.norm", self.epsilon)
        graph = net.finish(x, _EMBEDDING if self._shares_head(checkpoint) else _HEAD, self.vocabulary)
        checkpoint.check_all_used()
        return Model({TARGET: graph}, net.weights, self.max_context, {"layers": len(self.windows), "rope": self.rope})

    def _attention(self, net: GraphBuilder, x: str, module: str, window: int) -> str:
        size = self.head_size
        queries = net.linear(x, f"{module}.q_proj", self.heads * size)
        keys = net.linear(x, f"{module}.k_proj", self.kv_heads * size)
        values = net.linear(x, f"{module}.v_proj", self.kv_heads * size)
        if self.qkv_bias:  # after all three products, which can then run as one
            queries = net.add_bias(queries, f"{module}.q_proj")
            keys = net.add_bias(keys, f"{module}.k_proj")
            values = net.add_bias(values, f"{module}.v_proj")
        if self.head_norms:
            queries = net.norm(queries, f"{module}.q_norm", self.epsilon, size)
            keys = net.norm(keys, f"{module}.k_norm", self.epsilon, size)
        frequencies = rope_frequencies(self.rope, size)
        queries, keys = net.rotary(queries, frequencies), net.rotary(keys, frequencies)
        keys, values = net.cache_write(keys, f"{module}.keys", size), net.cache_write(values, f"{module}.values", size)
        mixed = net.attention(queries, keys, values, size**-0.5, window)
        return net.linear(mixed, f"{module}.o_proj", self.hidden, self.output_bias)

    def _mlp(self, net: GraphBuilder, x: str, module: str) -> str:
        gate = net.linear(x, f"{module}.gate_proj", self.intermediate, self.mlp_bias)
        up = net.linear(x, f"{module}.up_proj", self.intermediate, self.mlp_bias)
        return net.linear(net.multiply(net.silu(gate), up), f"{module}.down_proj", self.hidden, self.mlp_bias)

    def _shares_head(self, checkpoint: Checkpoint) -> bool:
        """Some tied checkpoints store the head too. If a fine-tune has changed it, transformers uses it as stored."""
        if not self.tied or f"{_HEAD}.weight" not in checkpoint:
            return self.tied
        pair = [checkpoint.take(f"{name}.weight", self.vocabulary, self.hidden) for name in (_EMBEDDING, _HEAD)]
        blocks = ((start, min(start + 1024, self.vocabulary)) for start in range(0, self.vocabulary, 1024))
        return all(np.array_equal(pair[0].floats(*block), pair[1].floats(*block)) for block in blocks)
