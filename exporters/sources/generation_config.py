"""The sampling settings and the banned tokens that a checkpoint asks for, read as transformers reads them."""

import logging
from typing import Any

import msgspec

from edgekit.errors import CheckpointError
from edgekit.exporters.sources.config import Config, read_json
from edgekit.exporters.sources.hub import Source
from edgekit.runtimes.bundle.manifest import Generation
from edgekit.runtimes.sampling.params import GREEDY, SamplingParams

GENERATION_CONFIG = "generation_config.json"
_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 50}
"""transformers' defaults under do_sample, which it may leave out of the file."""
_NOT_APPLIED = {
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("sequence_bias", "top_h", "forced_bos_token_id", "forced_eos_token_id", "stop_strings")),
    **dict.fromkeys(("exponential_decay_length_penalty", "force_words_ids", "dola_layers", "watermarking_config")),
}
"""The settings that edgekit does not implement, each with the value at which it does nothing."""

log = logging.getLogger("edgekit")


def read_generation(sources: list[Source], config: Config, stop_tokens: list[int], vocabulary: int) -> dict[str, Any]:
    """The manifest's `generation`: what differs from greedy decoding. In `sources`, an adapter precedes its base."""
    paths = [path for source in reversed(sources) if (path := source.find(GENERATION_CONFIG))]
    file = GENERATION_CONFIG if paths else config.file
    stated: dict[str, Any] = {}
    uses_config = not paths or sources[-1].gguf  # which holds a GGUF file's settings
    for values in [config.values] * bool(uses_config) + [*map(read_json, paths)]:
        stated |= {key: value for key, value in values.items() if value is not None}
    if ignored := [key for key, idle in _NOT_APPLIED.items() if stated.get(key, idle) != idle]:
        log.warning("The bundle does not keep %s, which %s sets.", " or ".join(ignored), file)
    stated = _WHEN_SAMPLING | stated if Config(stated, file).flag("do_sample", False) else stated | {"temperature": 0}
    if stated.get("top_k") == -1:  # vLLM's way to say all
        del stated["top_k"]
    sampling = {key: stated[key] for key, idle in GREEDY.items() if stated.get(key, idle) != idle}
    try:
        msgspec.convert(stated, Generation)
        SamplingParams(**sampling)
    except ValueError as error:
        raise CheckpointError(f"In {file}, {str(error).rstrip('.')}.") from error
    known = range(vocabulary)
    bans: dict[str, list[Any]] = {
        key: [token for token in stated.get(key, ()) if token in known]
        for key in ("suppress_tokens", "begin_suppress_tokens")
    }
    bans["bad_words_ids"] = [
        word
        for word in stated.get("bad_words_ids", ())
        if word and all(token in known for token in word) and not (len(word) == 1 and word[0] in stop_tokens)
    ]
    return sampling | {key: banned for key, banned in bans.items() if banned}
