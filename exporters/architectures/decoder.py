"""The pre-norm decoder with a gated MLP. The families differ only in these settings."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from edgekit.errors import CheckpointError
from edgekit.exporters.builder import GraphBuilder
from edgekit.exporters.checkpoint import Tensors
from edgekit.exporters.config import Config
from edgekit.exporters.model import Model
from edgekit.exporters.rope import rope_frequencies, rope_settings
from edgekit.runtimes.bundle.graph import KEYS, TARGET, VALUES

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

    def build(self, checkpoint: Tensors, prefix: str = "") -> Model:
        net = GraphBuilder(checkpoint, prefix)
        x = net.embed(_EMBEDDING, self.vocabulary, self.hidden)
        for index, window in enumerate(self.windows):
            x = self.layer(net, x, f"model.layers.{index}", window)
        x = net.norm(net.gather_rows(x), "model.norm", self.epsilon)
        graph = net.finish(net.linear(x, _EMBEDDING if self._shares_head(checkpoint) else _HEAD, self.vocabulary))
        checkpoint.check_all_used()
        return Model({TARGET: graph}, net.weights, self.max_context, {"layers": len(self.windows), "rope": self.rope})

    def layer(
        self, net: GraphBuilder, x: str, module: str, window: int = 0, normed: str = "", bidirectional: bool = False
    ) -> str:
        """`normed` is attention's input, for the draft heads that have another than the norm of `x`."""
        normed = normed or net.norm(x, f"{module}.input_layernorm", self.epsilon)
        queries, keys, values = self.heads_of(net, normed, module)
        mixed = net.attention(queries, keys, values, self.head_size**-0.5, window, bidirectional)
        x = net.add(x, net.linear(mixed, f"{module}.self_attn.o_proj", self.hidden, self.output_bias))
        normed = net.norm(x, f"{module}.post_attention_layernorm", self.epsilon)
        return net.add(x, self._mlp(net, normed, f"{module}.mlp"))

    def heads_of(self, net: GraphBuilder, x: str, layer: str, kinds: str = "qkv") -> list[str]:
        """Queries, and keys and values as written to the cache. Without "q", only the last two."""
        size, module = self.head_size, f"{layer}.self_attn"
        counts = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        heads = {kind: net.linear(x, f"{module}.{kind}_proj", counts[kind] * size) for kind in kinds}
        for kind in kinds:  # after all the products, which can then run as one
            if self.qkv_bias:
                heads[kind] = net.add_bias(heads[kind], f"{module}.{kind}_proj")
            if self.head_norms and kind != "v":
                heads[kind] = net.norm(heads[kind], f"{module}.{kind}_norm", self.epsilon, size)
            if kind != "v":
                heads[kind] = net.rotary(heads[kind], rope_frequencies(self.rope, size))
        heads["k"] = net.cache_write(heads["k"], module + KEYS, size)
        heads["v"] = net.cache_write(heads["v"], module + VALUES, size)
        return list(heads.values())

    def _mlp(self, net: GraphBuilder, x: str, module: str) -> str:
        gate = net.linear(x, f"{module}.gate_proj", self.intermediate, self.mlp_bias)
        up = net.linear(x, f"{module}.up_proj", self.intermediate, self.mlp_bias)
        return net.linear(net.multiply(net.silu(gate), up), f"{module}.down_proj", self.hidden, self.mlp_bias)

    def _shares_head(self, checkpoint: Tensors) -> bool:
        """Some tied checkpoints store the head too. If a fine-tune has changed it, transformers uses it as stored."""
        if not self.tied or f"{_HEAD}.weight" not in checkpoint:
            return self.tied
        pair = [checkpoint.take(f"{name}.weight", self.vocabulary, self.hidden) for name in (_EMBEDDING, _HEAD)]
        blocks = ((start, min(start + 1024, self.vocabulary)) for start in range(0, self.vocabulary, 1024))
        return all(np.array_equal(pair[0].floats(*block), pair[1].floats(*block)) for block in blocks)
