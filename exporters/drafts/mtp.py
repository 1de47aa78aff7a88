"""Multi-token prediction (DeepSeek-AI, 2024): a layer that is trained with the model, and shares its LM head."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures import nemotron, qwen
from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.architectures.layer_types import FULL
from edgekit.exporters.drafts.draft import Draft, DraftReader
from edgekit.exporters.drafts.eagle import first_and_next
from edgekit.exporters.sources.checkpoint import MTP_PREFIX
from edgekit.exporters.sources.config import Config
from edgekit.exporters.sources.wrappers import text_model_name

LAYER_COUNT = "mtp_num_hidden_layers"
READS_NORMED = "reads_normed_state"
"""Our own setting, for where it is not known which of the target's last states a layer was trained on."""


class Layout(NamedTuple):
    """The names of the modules."""

    token_norm: str
    state_norm: str
    projection: str
    layers: str
    final_norm: str


QWEN = Layout("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers", "mtp.norm")
_SPECULATORS = Layout(
    "mtp_layers.0.token_layernorm",
    "mtp_layers.0.hidden_layernorm",
    "mtp_layers.0.input_proj",
    "mtp_layers",
    "mtp_layers.0.final_layernorm",
)
_NEMOTRON = Layout("mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.0.eh_proj", "mtp.layers", "")


def mtp_name(name: str) -> str | None:
    """An MTP tensor's name without any wrapper's prefix. None for every other tensor."""
    inner = text_model_name(name) or ""
    return inner if inner.startswith((MTP_PREFIX, f"{_SPECULATORS.layers}.")) else None


def has_mtp(names: Iterable[str]) -> bool:
    return any(map(mtp_name, names))


def read_mtp(reader: DraftReader) -> Draft:
    """Reads the layouts of Qwen3.5, speculators and Nemotron-H."""
    checkpoint, config = (
        reader.checkpoint,
        Config(reader.config.section("transformer_layer_config") or reader.config.values),
    )
    if any(name.endswith((".qweight", ".weight_packed")) for name in checkpoint):
        raise CheckpointError("Its MTP layer is already quantized, and only one in floats is supported.")
    if f"{_NEMOTRON.projection}.weight" in checkpoint:
        return _read_nemotron(reader)
    layout = _SPECULATORS if f"{_SPECULATORS.projection}.weight" in checkpoint else QWEN
    # Any further layers are for further depths, where the first serves too.
    checkpoint.ignore(
        *(
            name
            for name in checkpoint
            if name.startswith(f"{layout.layers}.") and not name.startswith(f"{layout.layers}.0.")
        )
    )
    attention, has_experts = f"{layout.layers}.0.self_attn", f"{layout.layers}.0.mlp.gate.weight" in checkpoint
    if checkpoint.shape(f"{attention}.q_proj.weight")[0] != 2 * checkpoint.shape(f"{attention}.o_proj.weight")[-1]:
        if has_experts:
            raise CheckpointError("Its MTP layer has experts, and only Qwen3.5's and Nemotron-H's may.")
        return build_mtp(reader, layout, [reader.layer_shape(config, f"{layout.layers}.0")])
    has_bias = f"{attention}.q_proj.bias" in checkpoint
    return build_mtp(reader, layout, [gated_layer(Config(config.values | {"attention_bias": has_bias}), has_experts)])


def gated_layer(config: Config, has_experts: bool | None = None) -> Decoder:
    """Qwen3.5's layer of full attention, whose q_proj also holds a gate, and whose norms count from 1.

    Unless its tensors have told, it has experts if the model has.
    """
    if has_experts is None:
        has_experts = config.values.get("model_type") == "qwen3_5_moe_text"
    describe = qwen.describe_qwen3_5_moe if has_experts else qwen.describe_qwen3_5
    return describe(Config(config.values | {"num_hidden_layers": 1, "layer_types": [FULL]})).layers[0]


def build_mtp(reader: DraftReader, layout: Layout, layers: list[Decoder]) -> Draft:
    first, target = layers[0], reader.target
    if first.hidden != target.hidden:
        raise CheckpointError(f"Its hidden_size is {first.hidden}, but the model's is {target.hidden}.")
    net = reader.stored_as(first.storage)

    def step(state: str) -> tuple[str, str]:
        token = net.norm(target.embed(net), layout.token_norm, first.epsilon)
        joined = net.concatenate(token, net.norm(state, layout.state_norm, first.epsilon))
        x = net.linear(joined, layout.projection, target.hidden)
        for index, layer in enumerate(layers):
            x = layer.layer(net, x, f"{layout.layers}.{index}")
        x = net.norm(x, layout.final_norm, first.epsilon)
        return target.logits(net, net.gather_rows(x)), x

    state = target.final_state(net) if reader.config.flag(READS_NORMED, True) else target.residual(net, target.layers)
    return reader.draft("mtp", *first_and_next(reader, state, step))


def _read_nemotron(reader: DraftReader) -> Draft:
    """Each of its layers is attention, an MLP or a mixture, and the last one holds the final norm."""
    checkpoint, layers = reader.checkpoint, _NEMOTRON.layers
    count = next(index for index in itertools.count(1) if f"{layers}.{index}.norm.weight" not in checkpoint)
    marks = {"q_proj": "*", "gate": "E"}
    pattern = "".join(
        next((marks[name] for name in marks if f"{layers}.{index}.mixer.{name}.weight" in checkpoint), "-")
        for index in range(count)
    )
    kinds = {"hybrid_override_pattern": pattern, "layers_block_type": None, "layer_types": None}
    decoder = nemotron.describe(Config(reader.config.values | kinds))
    return build_mtp(reader, _NEMOTRON._replace(final_norm=f"{layers}.{count - 1}.final_layernorm"), decoder.layers)
