"""DFlash (Chen et al., 2026), which drafts a block of tokens in one pass, and DSpark, which adds a Markov head."""

from dataclasses import replace

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.layer_types import windows_by_layer_types
from edgekit.exporters.drafts.draft import Draft, DraftReader
from edgekit.exporters.sources.config import Config

_LARGEST_BLOCK = 64
_MARKOV_TABLE = "markov_head.markov_w1"
_UNSUPPORTED = {
    "candidate_selector.hidden_projection.weight": "DFlash2",
    "markov_head.joint_proj.weight": "DSpark with a recurrent Markov head",
}
"""Variants, each by a tensor that only it has."""


def read_dflash(reader: DraftReader) -> Draft:
    """Reads DFlash in the layouts of z-lab and speculators, and DSpark in that of speculators."""
    net, config, target = reader.net, reader.config, reader.target
    if variant := next((kind for name, kind in _UNSUPPORTED.items() if name in reader.checkpoint), None):
        raise CheckpointError(f"The variant {variant} is not supported.")
    if projector := config.section("dflash_config").get("projector_type"):
        raise CheckpointError(f"The variant with projector_type {projector!r} is not supported.")
    is_speculators = "speculators_model_type" in config.values
    has_markov_head = f"{_MARKOV_TABLE}.weight" in reader.checkpoint
    if has_markov_head and not is_speculators:
        raise CheckpointError("DSpark is supported only in the layout of the speculators package.")
    layer_config = Config(config.section("transformer_layer_config")) if is_speculators else config
    settings = Config(config.values | config.section("dflash_config"))
    layer = replace(reader.layer_shape(layer_config, "layers.0"), windows=windows_by_layer_types(layer_config))
    ids = settings.values.get("aux_hidden_state_layer_ids" if is_speculators else "target_layer_ids")
    layers = reader.layer_ids(ids, _default_layers(target.layers, len(layer.windows)), offset=not is_speculators)
    mask_token = settings.integer("mask_token_id", least=0)
    block_size = settings.integer("block_size", 8 if is_speculators else None, least=2)
    if mask_token >= target.vocabulary or block_size > _LARGEST_BLOCK:
        raise CheckpointError(
            f"Its mask_token_id must be in the vocabulary, and its block_size at most {_LARGEST_BLOCK}."
        )
    reader.checkpoint.ignore("verifier_norm.", "verifier_lm_head.")
    reader.checkpoint.ignore("confidence_head.")  # the planner learns each depth's acceptance rate itself

    features = net.norm(reader.project_residuals(layers), "hidden_norm", layer.epsilon)
    for index in range(len(layer.windows)):
        layer.project_heads(net, features, f"layers.{index}", "kv")
    context = reader.end_graph("context", None)

    x = reader.embed("embed_tokens")
    for index, window in enumerate(layer.windows):
        both_ways = not window or config.flag("sliding_window_non_causal", False)
        x = layer.layer(net, x, f"layers.{index}", window, bidirectional=both_ways)
    size = config.integer("draft_vocab_size", target.vocabulary)
    if has_markov_head:
        block = reader.end_graph("block", None, net.norm(x, "norm", layer.epsilon))
        levels = [reader.end_graph("head", _markov_logits(reader, size)), block]
    else:
        levels = [reader.end_graph("block", _logits(reader, net.norm(net.gather_rows(x), "norm", layer.epsilon), size))]

    first_row = 1 - config.flag("sample_from_anchor", config.values.get("speculators_model_type") == "dspark")
    shape = {"mask_token": mask_token, "block_size": block_size, "first_row": first_row}
    draft = reader.draft("dspark" if has_markov_head else "dflash", context, levels, reader.vocabulary(size), **shape)
    return draft.with_facts(reads_layers=layers, rope_theta=layer.rope["rope_theta"])


def _logits(reader: DraftReader, x: str, size: int, may_cap: bool = True) -> str:
    if size != reader.target.vocabulary or "lm_head.weight" in reader.checkpoint:
        return reader.net.linear(x, "lm_head", size)
    return reader.target.logits(reader.net, x, may_cap)


def _markov_logits(reader: DraftReader, size: int) -> str:
    """The logits for a row of the block, plus a low-rank bias from the token before.

    The LM head runs here and not with the block, since logits for every row would make the states far too wide.
    """
    net, rank = reader.net, reader.checkpoint.shape(f"{_MARKOV_TABLE}.weight")[-1]
    state, token = net.columns(0, reader.target.hidden), net.embed(_MARKOV_TABLE, reader.target.vocabulary, rank)
    if "markov_head.gate_proj.weight" in reader.checkpoint:
        gate = net.linear(net.concatenate(state, token), "markov_head.gate_proj", rank, bias=True)
        token = net.call("SigmoidGate", token, gate)
    state, token = net.gather_rows(state), net.gather_rows(token)
    return net.add(_logits(reader, state, size, may_cap=False), net.linear(token, "markov_head.markov_w2", size))


def _default_layers(layers: int, count: int) -> list[int]:
    if count == 1:
        return [layers // 2 + 1]
    return [round(1 + index * (layers - 4) / (count - 1)) + 1 for index in range(count)]
