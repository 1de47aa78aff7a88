"""A drafter that a bundle holds, as its manifest describes it."""

from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

from msgspec import Meta

from edgekit.runtimes.ir.graph import Graph

NODE_PRICES = (0.05, 0.15, 0.3, 0.5)
"""What verifying one more node may cost, in tokens. Nodes are nearly free on a GPU, and dear on a CPU."""
_Gain = Annotated[float, Meta(ge=0, le=10)]
_Gains = Annotated[list[_Gain], Meta(min_length=len(NODE_PRICES), max_length=len(NODE_PRICES))]


@dataclass(frozen=True)
class DraftSpec:
    name: Annotated[str, Meta(pattern=r"^[a-z][a-z0-9-]{0,39}\Z")]
    method: str
    context: str | None
    """The graph that takes in the committed text, if the drafter has a cache of its own."""
    levels: Annotated[list[str], Meta(min_length=1)]
    """The graph that drafts after a node, by the node's depth. Some methods use one for all depths."""
    settings: dict[str, int] = field(default_factory=dict)
    gains: _Gains = field(default_factory=lambda: [0.45, 0.35, 0.25, 0.12])
    """What it adds to the training-free drafters at each of NODE_PRICES. The planner starts from this."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Information that `inspect` shows."""
    block: str | None = None
    """For DSpark and DFlash2, the graph that runs once a round, and whose hidden states the level scores."""

    @property
    def graphs(self) -> list[str]:
        return [name for name in (self.context, *self.levels, self.block) if name]

    def stored(self) -> dict[str, Any]:
        """Its entry in the manifest. `block` is there only if used, since a reader refuses fields that it lacks."""
        return {key: value for key, value in asdict(self).items() if key != "block" or value}

    def check(self, graphs: dict[str, Graph]) -> None:
        """Raises ValueError if a graph is missing. How the graphs fit together is checked whenever one runs."""
        if missing := [name for name in self.graphs if name not in graphs]:
            raise ValueError(f"it needs the graph {missing[0]}")
