"""A decoder's structure, which its graph records for pruning, calibration and drafters to read."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

BlockKind: TypeAlias = Literal["embedding", "attention", "recurrent", "mlp", "experts", "per_layer_input", "head"]


@dataclass(frozen=True)
class Block:
    """A run of calls from one value of the residual stream to the next. A layer is a mixer and a feed-forward block."""

    kind: BlockKind
    layer: int
    """Its number in the checkpoint, which pruning does not change. The head's is the checkpoint's number of layers."""
    input: str
    output: str
    writer: str
    """The matrix whose product is added to the residual stream. Or else the embedding table, or the LM head."""
    norm: str = ""
    """The weight of the norm on its input, if it has one."""
    readers: tuple[str, ...] = ()
    """The matrices that read its input: any gate, then q, k and v, or up. An embedding's make per-layer inputs.

    A mixture of experts has several products to add. Its writer is its last matrix, and these are all the others.
    """
    is_linear: bool = True
    """Whether each output of the last reader reaches the writer linearly, and nothing else."""

    @property
    def matrices(self) -> list[str]:
        return [*self.readers, self.writer]
