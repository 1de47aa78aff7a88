"""One projection of all a layer's experts as one matrix, whether a checkpoint has them in one tensor or in one each."""

import itertools
import re
from collections.abc import Callable
from dataclasses import replace

from edgekit.errors import CheckpointError
from edgekit.exporters.model import LazyWeight
from edgekit.exporters.sources.checkpoint import Checkpoint, Tensors

_LFM_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_STACK = re.compile(r"(.*\.experts)\.(gate_proj|up_proj|down_proj)\.(weight|bias)")
_OWN = re.compile(r"(.*\.experts)\.\d+\.(\w+)(\..*)")


def is_stack(name: str) -> bool:
    return bool(_STACK.fullmatch(name))


def stack_name(name: str) -> str:
    """A tensor's name with its expert's number left out. Other names stay as they are."""
    if not (found := _OWN.fullmatch(name)):
        return name
    module, own, ending = found.groups()
    return f"{module}.{next((usual for usual, other in _LFM_NAMES.items() if other == own), own)}{ending}"


def own_spellings(stack: str, expert: int) -> list[str]:
    """The names that one expert's part of a stack may have."""
    module, projection, ending = stack.rsplit(".", 2)
    return [f"{module}.{expert}.{each}.{ending}" for each in (projection, _LFM_NAMES[projection])]


def _own_names(tensors: Tensors, stack: str) -> list[str]:
    """The name of each expert's part of a stack, if they are stored apart."""
    found = (next((x for x in own_spellings(stack, at) if x in tensors), "") for at in itertools.count())
    return list(itertools.takewhile(bool, found)) if is_stack(stack) else []


def stack_sizes(checkpoint: Checkpoint, stack: str) -> tuple[int, ...]:
    """The number of experts and then one's shape, as they are stored. It is empty if the checkpoint lacks them."""
    if own := _own_names(checkpoint, stack):
        return len(own), *checkpoint.shape(own[0])
    if stack not in checkpoint or not (experts := checkpoint.experts_in(stack)):
        return ()
    height, *inputs = checkpoint.shape(stack)
    return experts, height // experts, *inputs


def take_stack(tensors: Tensors, stack: str, experts: int, *shape: int) -> LazyWeight:
    """`shape` is one expert's."""
    spellings = (enumerate(own_spellings(stack, expert)) for expert in (0, experts - 1))  # so a missing one is named
    spelling = next((at for at, name in itertools.chain(*spellings) if name in tensors), None)
    if spelling is None:
        return tensors.take(stack, experts * shape[0], *shape[1:])
    parts = [tensors.take(own_spellings(stack, expert)[spelling], *shape) for expert in range(experts)]
    if len(formats := {part.format for part in parts}) > 1:
        raise CheckpointError(
            f"The experts in {stack} differ in format ({'; '.join(sorted(map(str, formats)))}), and a bundle "
            "holds them in one. `--quant fp16` widens them."
        )
    return LazyWeight.stacked(parts)


def made_when_read(make: Callable[[], LazyWeight]) -> LazyWeight:
    """Makes an expert once to check it, and again for each read: all experts' scales or factors take gigabytes."""
    return replace(make(), rows=lambda start, stop: make().rows(start, stop))
