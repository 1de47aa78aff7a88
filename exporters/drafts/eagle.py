"""EAGLE-1 and 2 (Li et al., 2024), which share their weights, and EAGLE-3 (Li et al., 2025)."""

from collections.abc import Callable
from dataclasses import replace

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.layer_types import windows_by_layer_types
from edgekit.exporters.drafts.draft import Draft, DraftReader
from edgekit.exporters.sources.config import Config

LAYER_IDS, _ANGELSLIM_IDS = "eagle_aux_hidden_state_layer_ids", "aux_hidden_states_layer_ids"
FEEDS_NORM_BACK = "feeds_norm_back"
"""Our own setting, for where `norm_output` is ambiguous."""


def is_specforge(config: Config) -> bool:
    return "LlamaForCausalLMEagle3" in str(config.values.get("architectures"))


def default_layers(layers: int) -> list[int]:
    return [2, layers // 2, layers - 3]


def read_eagle(reader: DraftReader) -> Draft:
    net, target = reader.net, reader.target
    layer = reader.layer_shape(reader.config, "layers.0")

    def step(state: str) -> tuple[str, str]:
        joined = net.concatenate(reader.embed("embed_tokens"), state)
        x = net.linear(joined, "fc", target.hidden, bias=reader.config.flag("bias", "fc.bias" in reader.checkpoint))
        for index in range(len(layer.windows)):
            x = layer.layer(net, x, f"layers.{index}", normed="" if index else x)  # the first has no input norm
        return target.logits(net, net.gather_rows(x)), x

    graphs = first_and_next(reader, target.final_state(net), step)
    return reader.draft("eagle", *graphs).with_facts(rope_theta=layer.rope["rope_theta"])


def read_eagle3(reader: DraftReader) -> Draft:
    """Reads the layouts of SafeAILab, SpecForge, AngelSlim and speculators."""
    net, config, target = reader.net, reader.config, reader.target
    is_speculators = "speculators_model_type" in config.values
    first = "layers.0" if "layers.0.hidden_norm.weight" in reader.checkpoint else "midlayer"
    layer_config = Config(config.section("transformer_layer_config")) if is_speculators else config
    layer, layers = _eagle3_layer(reader, layer_config, first), _tapped_layers(reader)
    size = config.integer("draft_vocab_size", target.vocabulary)
    # In SpecForge, `norm_output` says whether the head has a norm at all. Elsewhere, whether that is fed back.
    has_norm = config.flag("norm_output", True) or not is_specforge(config)
    feeds_norm_back = config.flag(FEEDS_NORM_BACK, config.flag("norm_output", False))
    reader.checkpoint.ignore("verifier_norm.", "verifier_lm_head.", *([] if has_norm else ["norm."]))

    def step(state: str) -> tuple[str, str]:
        normed = net.norm(state, f"{first}.hidden_norm", layer.epsilon)
        token = net.norm(reader.embed("embed_tokens"), f"{first}.input_layernorm", layer.epsilon)
        x = normed if config.flag("norm_before_residual", False) else state
        x = layer.layer(net, x, first, layer.windows[0], normed=net.concatenate(token, normed))
        for index, window in enumerate(layer.windows[1:], 1):
            x = layer.layer(net, x, f"layers.{index}", window)
        final = net.norm(x, "norm", layer.epsilon) if has_norm else x
        return net.linear(net.gather_rows(final), "lm_head", size), final if feeds_norm_back else x

    graphs = first_and_next(reader, _project(reader, layers, layer.epsilon), step)
    draft = reader.draft("eagle3", *graphs, reader.vocabulary(size))
    return draft.with_facts(reads_layers=layers, rope_theta=layer.rope["rope_theta"])


def first_and_next(reader: DraftReader, features: str, step: Callable[[str], tuple[str, str]]) -> tuple[str, list[str]]:
    first = reader.end_graph("first", *step(features))
    return first, [reader.end_graph("next", *step(reader.net.columns(0, reader.target.hidden)))]


def _tapped_layers(reader: DraftReader) -> list[int]:
    """The target's layers whose inputs it reads. SpecForge's nested ids, and AngelSlim's, count a layer's output."""
    config, default = reader.config, default_layers(reader.target.layers)
    nested = config.section("eagle_config").get(LAYER_IDS)
    ids = config.values.get(LAYER_IDS) if nested is None else nested
    layers = reader.layer_ids(ids, default, offset=nested is not None)
    trained = reader.layer_ids(config.values.get(_ANGELSLIM_IDS), layers, offset=1)
    if ids is not None and trained != layers:
        raise CheckpointError(
            f"In config.json, {LAYER_IDS} means the hidden states {layers}, and {_ANGELSLIM_IDS} means {trained}. "
            "Remove the wrong one."
        )
    return trained


def _eagle3_layer(reader: DraftReader, config: Config, module: str) -> Decoder:
    hidden = reader.config.integer("target_hidden_size", reader.target.hidden)
    if hidden != reader.target.hidden:
        raise CheckpointError(f"Its target_hidden_size is {hidden}, but the model's is {reader.target.hidden}.")
    return replace(reader.layer_shape(config, module), windows=windows_by_layer_types(config))


def _project(reader: DraftReader, layers: list[int], epsilon: float) -> str:
    net, config = reader.net, reader.config
    if not config.flag("fc_norm", False) and not config.flag("norm_before_fc", False):
        return reader.project_residuals(layers)
    parts = [reader.target.residual(net, layer) for layer in layers]
    if config.flag("fc_norm", False):
        joined = net.concatenate(*(net.norm(part, f"fc_norm.{index}", epsilon) for index, part in enumerate(parts)))
    else:
        joined = net.norm(net.concatenate(*parts), "input_norm", epsilon)
    return net.linear(joined, "fc", reader.target.hidden)
