"""The drafters by name."""

from edgekit.runtimes.drafters.contract import Drafter
from edgekit.runtimes.drafters.recycling import RecyclingDrafter
from edgekit.runtimes.drafters.suffix import SuffixDrafter

DRAFTERS: dict[str, type[Drafter]] = {drafter.name: drafter for drafter in (SuffixDrafter, RecyclingDrafter)}
