"""A GGUF file's RoPE settings, under transformers' names."""

from typing import Any

from edgekit.errors import CheckpointError
from edgekit.exporters.sources.gguf.model_file import ModelFile

DIVISORS = "frequency_divisors"
"""Our own setting. Files keep only these of Llama 3's scaling and of the proportional one."""
_ORIGINAL = {"original_max_position_embeddings": "original_context_length"}
_YARN = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "truncate": "yarn_truncate"}
_YARN |= {"attention_factor": "yarn_attn_factor", "mscale_all_dim": "yarn_log_multiplier"}


def rope_parameters(file: ModelFile, head_size: int) -> dict[str, Any]:
    settings = file.settings
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base", 1e4)}
    if (rotated := settings.integer("rope.dimension_count", head_size)) != head_size:
        rope["partial_rotary_factor"] = rotated / head_size
    if "rope_freqs.weight" in file.tensors:
        rope[DIVISORS] = file.small("rope_freqs.weight").tolist()
    return rope | _scaling(file)


def sliding_rope_parameters(file: ModelFile, usual_base: float) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": file.settings.number("rope.freq_base_swa", usual_base)}


def _scaling(file: ModelFile) -> dict[str, Any]:
    values = file.settings.values

    def stated(keys: dict[str, str]) -> dict[str, Any]:
        return {ours: values[key] for ours, theirs in keys.items() if (key := f"rope.scaling.{theirs}") in values}

    if "rope_factors_long.weight" in file.tensors:
        factors = {f"{kind}_factor": file.small(f"rope_factors_{kind}.weight").tolist() for kind in ("long", "short")}
        return {"rope_type": "longrope"} | factors | stated(_ORIGINAL | {"attention_factor": "attn_factor"})
    kind = values.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise CheckpointError(f"{file.name} has the RoPE scaling {kind!r}, which is not supported without its factors.")
    if kind == "none" or not (factor := values.get("rope.scaling.factor", values.get("rope.scale_linear"))):
        return {}
    own = stated(_ORIGINAL | _YARN) if kind == "yarn" else {}
    return {"rope_type": kind, "factor": factor} | own | ({"mscale": 1.0} if "mscale_all_dim" in own else {})
