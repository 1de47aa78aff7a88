"""Token recycling: proposes what the target ranked highest when it last saw the same token or pair of tokens."""

from edgekit.runtimes.backends.contract import CANDIDATES, Sequence
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.manifest import RECYCLING_TABLE, damaged
from edgekit.runtimes.drafters.contract import Drafter, Evidence, Node, Proposal, Round

_Ranking = tuple[list[int], list[float]]

_LEVELS = 8  # of the target's probability, which is cut by its square root
_LEAST_CHANCE = 0.02
MAX_PAIRS = 16_384
"""Tokens and pairs together. About 12 MB."""


def _evidence_by_level(scale: float) -> list[Evidence]:
    return [Evidence(scale * ((level + 0.5) / _LEVELS) ** 2) for level in range(_LEVELS + 1)]


class RecyclingDrafter(Drafter):
    name = "recycling"

    def __init__(self, bundle: Bundle) -> None:
        self._seen: dict[int | tuple[int, ...], _Ranking] = {}
        self._after_pair, self._after_token, self._from_table = map(_evidence_by_level, (1.5, 0.5, 0.7))
        self._table_rows: dict[int, int] = {}
        if table := bundle.read_arrays(RECYCLING_TABLE):
            try:
                tokens, self._candidates, self._chances = table["tokens"], table["candidates"], table["chances"]
            except KeyError as error:
                raise damaged(bundle.folder, f"{RECYCLING_TABLE} lacks {error}") from error
            if not self._candidates.shape == self._chances.shape == (tokens.size, CANDIDATES):
                raise damaged(bundle.folder, f"the shapes in {RECYCLING_TABLE} do not agree")
            self._table_rows = {token: row for row, token in enumerate(tokens.ravel().tolist())}

    def begin(self, sequence: Sequence, prompt: list[int]) -> None:
        """Prompts are not scored, so there is nothing to learn from them."""

    def expand(self, sequence: Sequence, frontier: list[Node]) -> list[list[Proposal]]:
        return [self._propose(node) for node in frontier]

    def observe(self, sequence: Sequence, outcome: Round) -> None:
        if len(self._seen) > MAX_PAIRS:
            self._seen = {key: ranking for key, ranking in self._seen.items() if isinstance(key, int)}
            if len(self._seen) > MAX_PAIRS // 2:
                self._seen.clear()
        seen, (candidates, chances, _) = self._seen, outcome.scores
        for node in (*reversed(outcome.nodes), *outcome.path):  # what really happened is written last
            seen[node.token] = seen[node.recent[-2:]] = candidates[node.row], chances[node.row]

    def _propose(self, node: Node) -> list[Proposal]:
        if ranking := self._seen.get(node.recent[-2:]):
            evidence = self._after_pair
        elif ranking := self._seen.get(node.token):
            evidence = self._after_token
        elif (row := self._table_rows.get(node.token)) is not None:
            ranking, evidence = (self._candidates[row].tolist(), self._chances[row].tolist()), self._from_table
        else:
            return []
        # NaN fails the comparison too.
        return [
            (token, evidence[int(chance**0.5 * _LEVELS)])
            for token, chance in zip(*ranking, strict=True)
            if _LEAST_CHANCE <= chance <= 1
        ]
