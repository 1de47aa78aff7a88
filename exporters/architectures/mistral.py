"""Mistral: Llama with a sliding window in every layer."""

from dataclasses import replace

from edgekit.exporters.architectures.decoder import Decoder
from edgekit.exporters.config import Config


def describe(config: Config) -> Decoder:
    decoder = Decoder.read(config, max_context=131_072, kv_heads=8)
    return replace(decoder, windows=(sliding_window(config),) * len(decoder.windows))


def sliding_window(config: Config) -> int:
    """An absent key means 4096, and null means no window."""
    return config.integer("sliding_window", 0 if "sliding_window" in config.values else 4096, least=0)
