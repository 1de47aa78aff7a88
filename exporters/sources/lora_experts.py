"""PEFT's LoRA on a parameter that holds all of a layer's experts, as `target_parameters` makes it."""

import re
from dataclasses import dataclass

from edgekit.errors import CheckpointError
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.checkpoint import Checkpoint
from edgekit.exporters.sources.config import ADAPTER_CONFIG, Config
from edgekit.exporters.sources.expert_stacks import stack_sizes
from edgekit.exporters.sources.fused_experts import gate_and_up
from edgekit.runtimes.ir.elements import Array

_MERGEABLE = ("weight", "gate_up_proj", "up_proj", "down_proj")


def target_parameters(settings: Config) -> list[str]:
    targets = settings.values.get("target_parameters") or []
    if not isinstance(targets, list):
        raise CheckpointError(f"In {ADAPTER_CONFIG}, target_parameters must be a list, not {targets!r}.")
    if other := next((x for x in targets if type(x) is not str or x.rpartition(".")[2] not in _MERGEABLE), None):
        raise CheckpointError(
            f"The adapter's target_parameters has {other!r}, and only matrices and experts' projections are merged "
            "here. Merge it with PEFT first."
        )
    return targets


def is_targeted(settings: Config, parameter: str) -> bool:
    return any(f".{parameter}".endswith(f".{target}") for target in target_parameters(settings))


@dataclass(frozen=True)
class FusedUpdate:
    parameter: str
    rank: int
    on_inputs: LazyWeight
    on_outputs: LazyWeight
    is_swapped: bool
    """Whether A is the factor on the outputs."""
    experts: int
    own_rows: range
    """The projection's among an expert's outputs."""

    def added_to(self, stack: LazyWeight, scale: float) -> LazyWeight:
        return LazyWeight.stacked([self._merged(stack.part(at, self.experts), at, scale) for at in range(self.experts)])

    def _merged(self, base: LazyWeight, expert: int, scale: float) -> LazyWeight:
        def factor(whole: LazyWeight, is_a: bool, own: range) -> Array:
            """As [channels, rank]. A has each expert's rows together, and in B the experts' columns take turns."""
            if is_a:
                return whole.part(expert, self.experts).whole().T[own.start : own.stop : own.step]
            return whole.floats(own[0], own[-1] + 1)[:: own.step, expert :: self.experts]

        def rows(start: int, stop: int) -> Array:
            up = factor(self.on_outputs, self.is_swapped, self.own_rows[start:stop])
            down = factor(self.on_inputs, not self.is_swapped, range(base.shape[1]))
            values: Array = base.floats(start, stop) + scale * up @ down.T
            return values

        return LazyWeight(base.shape, rows)


def fused_update(
    tensors: Checkpoint, settings: Config, prefix: str, base: Checkpoint, stack: str
) -> FusedUpdate | None:
    """The adapter's update of a stack of `base`. Its tensors' names start with `prefix`."""
    module, projection, ending = stack.rsplit(".", 2)
    if ending != "weight" or (outermost := f"{prefix}{module}.lora_A.weight") not in tensors:
        return None
    experts, height, inputs = stack_sizes(base, stack)
    is_gated, is_gpt_oss = (bool(stack_sizes(base, f"{module}.{x}")) for x in ("gate_proj.weight", "down_proj.bias"))
    first = "gate_up_proj" if is_gated else "up_proj"
    parameter = projection if projection == "down_proj" else first
    # No name tells the parameter: PEFT wraps the module once for each, and for the last one outermost.
    in_peft = tensors.stored_name(outermost).removeprefix(prefix).removesuffix(".lora_A.weight")
    wrapped = [name for name in ("down_proj", first) if is_targeted(settings, f"{in_peft}.{name}")]
    if parameter not in wrapped:
        return None
    stem = f"{prefix}{module}{'.base_layer' * wrapped.index(parameter)}.lora_"
    outputs = height * (1 + (parameter == "gate_up_proj"))
    own_rows = gate_and_up(outputs, is_gpt_oss)[projection.removesuffix("_proj")] if outputs > height else range(height)
    shape = tensors.shape(f"{stem}A.weight")
    is_swapped = shape[1:] == (outputs,) if inputs != outputs else _swaps_sides(settings, is_gpt_oss)
    rank = max(1, shape[0] // experts if shape else 0)
    a = tensors.take(f"{stem}A.weight", rank * experts, outputs if is_swapped else inputs)
    b = tensors.take(f"{stem}B.weight", inputs if is_swapped else outputs, rank * experts)
    on_inputs, on_outputs = (b, a) if is_swapped else (a, b)
    return FusedUpdate(f"{in_peft}.{parameter}", rank, on_inputs, on_outputs, is_swapped, experts, own_rows)


def _swaps_sides(settings: Config, is_gpt_oss: bool) -> bool:
    """PEFT up to 0.18 took all experts for transposed, as only gpt-oss's are. 0.19.0 had every family reversed."""
    version = tuple(map(int, re.findall(r"\d{1,9}", str(settings.values.get("peft_version")))[:3]))
    return version == (0, 19, 0) or (version < (0, 19) and not is_gpt_oss)
