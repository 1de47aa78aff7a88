"""DFlash (Chen et al., 2026), which drafts a block of tokens in one pass, and its heirs DSpark and DFlash2."""

from dataclasses import replace
from functools import partial

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.layer_types import windows_by_layer_types
from edgekit.exporters.drafts import dflash2
from edgekit.exporters.drafts.draft import Draft, DraftReader
from edgekit.exporters.sources.config import Config

_LARGEST_BLOCK = 64
_MARKOV_TABLE = "markov_head.markov_w1"


def read_dflash(reader: DraftReader) -> Draft:
    """Reads the layouts of z-lab, DeepSpec and speculators. The tensors say which of the three methods it is."""
    net, config, target = reader.net, reader.config, reader.target
    if "markov_head.joint_proj.weight" in reader.checkpoint:
        raise CheckpointError("The variant DSpark with a recurrent Markov head is not supported.")
    if (projector := config.section("dflash_config").get("projector_type")) not in (None, "", "dspark"):
        raise CheckpointError(f"The variant with projector_type {projector!r} is not supported.")
    is_speculators = "speculators_model_type" in config.values
    has_markov_head = f"{_MARKOV_TABLE}.weight" in reader.checkpoint
    has_selector = f"{dflash2.SELECTOR}.hidden_projection.weight" in reader.checkpoint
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
    layer = replace(layer, around=partial(dflash2.convolve_around, settings)) if has_selector else layer
    slides_causally = not config.flag("sliding_window_non_causal", has_selector and is_speculators)
    for index, window in enumerate(layer.windows):
        is_causal = config.flag("is_causal", bool(window) and slides_causally)
        x = layer.layer(net, x, f"layers.{index}", window, bidirectional=not is_causal)
    size, block = config.integer("draft_vocab_size", target.vocabulary), None
    if has_markov_head or has_selector:
        block = reader.end_graph("block", None, net.norm(x, "norm", layer.epsilon))
        unary = partial(_unary_logits, reader, settings)
        logits = dflash2.selected_logits(reader, settings, unary) if has_selector else _markov_logits(reader, size)
    else:
        logits = _logits(reader, net.norm(net.gather_rows(x), "norm", layer.epsilon), size)
    levels = [reader.end_graph("head" if block else "block", logits)]

    method = "dflash2" if has_selector else "dspark" if has_markov_head else "dflash"
    first_row = 1 - config.flag("sample_from_anchor", config.values.get("speculators_model_type", method) == "dspark")
    shape = {"mask_token": mask_token, "block_size": block_size, "first_row": first_row}
    draft = reader.draft(method, context, levels, reader.vocabulary(size), **shape)
    draft = replace(draft, spec=replace(draft.spec, block=block))
    return draft.with_facts(reads_layers=layers, rope_theta=layer.rope["rope_theta"])


def _logits(reader: DraftReader, x: str, size: int, may_cap: bool = True) -> str:
    if size != reader.target.vocabulary or "lm_head.weight" in reader.checkpoint:
        return reader.net.linear(x, "lm_head", size)
    return reader.target.logits(reader.net, x, may_cap)


def _unary_logits(reader: DraftReader, settings: Config, x: str) -> str:
    """DFlash2's logits before its selector. Their scale matters there, so its config repeats the target's."""
    net = reader.net
    logits = _logits(reader, net.scale(x, settings.number("output_multiplier", 1)), reader.target.vocabulary, False)
    has_cap = settings.values.get("final_logit_softcapping")
    return net.call("Softcap", logits, cap=settings.number("final_logit_softcapping")) if has_cap else logits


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
