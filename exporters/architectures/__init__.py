"""The supported architectures, by the config's model_type."""

from collections.abc import Callable

from edgekit.errors import CheckpointError
from edgekit.exporters.architectures import llama, mistral, qwen
from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.config import Config

ARCHITECTURES: dict[str, Callable[[Config], Decoder]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
}


def describe(config: Config) -> Decoder:
    """Needs only the config, so that an unsupported model is refused before its weights are downloaded."""
    kind = str(config.values.get("model_type"))
    if kind not in ARCHITECTURES:
        raise CheckpointError(f"The architecture {kind!r} is not supported. These are: {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[kind](config)
