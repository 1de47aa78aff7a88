"""Gemma 4's assistant: a narrow decoder with no keys or values of its own, which attends to the target's."""

from dataclasses import replace

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures import gemma4
from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.drafts.draft import Draft, DraftReader
from edgekit.exporters.drafts.eagle import first_and_next
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.sources.config import Config

PROJECTION = "pre_projection"
_WHOLE_TEXT = 2**30


def read_assistant(reader: DraftReader) -> Draft:
    """The centroid head, which picks the rows of the LM head to score, is left out. Trimming does its job."""
    target, checkpoint = reader.target, reader.checkpoint
    decoder = _describe(reader.config)
    sizes = {"backbone_hidden_size": (checkpoint.shape("post_projection.weight")[0], target.hidden)}
    for key, (own, expected) in (sizes | {"vocab_size": (decoder.vocabulary, target.vocabulary)}).items():
        if own != expected:
            raise CheckpointError(f"Its {key} is {own}, but the model's is {expected}.")
    layers = [_on_target_caches(layer, target) for layer in decoder.layers]
    head = "lm_head" if "lm_head.weight" in checkpoint else "model.embed_tokens"
    checkpoint.ignore("masked_embedding.", "model.embed_tokens.", *decoder.ignored)
    net = reader.stored_as(decoder.storage)

    def step(state: str) -> tuple[str, str]:
        net.borrow_caches(target.graph.caches)
        token = net.scale(target.embed(net), target.hidden**0.5)
        x = net.linear(net.concatenate(token, state), PROJECTION, decoder.hidden)
        for index, layer in enumerate(layers):
            x = layer.layer(net, x, f"model.layers.{index}", layer.windows[0])
        x = net.norm(x, "model.norm", decoder.epsilon)
        fed_back = net.linear(x, "post_projection", target.hidden)
        return net.linear(net.gather_rows(x), head, target.vocabulary), fed_back

    first, deeper = first_and_next(reader, target.final_state(net), step)
    return reader.draft("assistant", None, [first, *deeper])


def _describe(config: Config) -> Decoder:
    text = Config(config.section("text_config") or config.values)
    is_unified = "unified" in str(text.values.get("model_type") or config.values.get("model_type"))
    shared = {"num_kv_shared_layers": text.integer("num_hidden_layers"), "hidden_size_per_layer_input": 0}
    return (gemma4.describe_unified if is_unified else gemma4.describe)(Config(text.values | shared))


def _on_target_caches(layer: Decoder, target: Target) -> Decoder:
    """The layer, reading the target's last cache of its own kind. As in transformers, a window holds one token more."""
    (window,), kind = layer.windows, "sliding" if layer.windows[0] else "global"
    caches, reach = target.last_caches(is_sliding=bool(window))
    if not caches or target.graph.recurrent:
        raise CheckpointError(f"It reads the cache of a Gemma 4 model's last {kind} layer, and this model has none.")
    if caches[0].head_size != layer.head_size or layer.heads % caches[0].heads:
        raise CheckpointError(
            f"Its {kind} layers have {layer.heads} heads of size {layer.head_size}, which cannot read the model's "
            f"{caches[0].heads} of size {caches[0].head_size}."
        )
    seen = min(window, reach) + 1 if window else _WHOLE_TEXT
    return replace(layer, lender="", borrowed=tuple(cache.name for cache in caches), windows=(seen,))
