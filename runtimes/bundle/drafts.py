"""A drafter that a bundle holds, as its manifest describes it."""

import re
from dataclasses import dataclass, field
from typing import Any

from edgekit.runtimes.bundle.graph import Graph

NAME = re.compile(r"[a-z][a-z0-9-]{0,39}")


@dataclass(frozen=True)
class DraftSpec:
    name: str
    method: str
    context: str | None
    """The graph that takes in the committed text, if the drafter has a cache of its own."""
    levels: list[str]
    """The graph that drafts after a node, by the node's depth. Some methods use one for all depths."""
    settings: dict[str, int] = field(default_factory=dict)
    gain: float = 0.5
    """How often it supplies a token that the training-free drafters lack. The planner starts from this."""
    facts: dict[str, Any] = field(default_factory=dict)
    """For people to read."""

    @property
    def graphs(self) -> list[str]:
        return [*([self.context] if self.context else []), *self.levels]

    def check(self, graphs: dict[str, Graph]) -> None:
        """Raises ValueError or TypeError. How the graphs fit together is checked whenever one runs."""
        if not NAME.fullmatch(self.name) or not self.levels or not 0 <= self.gain <= 10:
            raise ValueError("its name, levels or gain is not valid")
        if missing := [name for name in self.graphs if name not in graphs]:
            raise ValueError(f"it needs the graph {missing[0]}")
        if not all(type(value) is int for value in dict(self.settings).values()) or type(self.facts) is not dict:
            raise ValueError("its settings must be whole numbers")
