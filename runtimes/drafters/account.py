"""What a network drafter adds and what it costs, and so whether to ask it."""

from edgekit.runtimes.drafters.contract import Node, Proposal

_PRIOR_WEIGHT = 40.0
_FADING = 0.99
_PROBING_SHARE = 0.01
"""Of the time, spent on asking a drafter that does not seem to pay, in case it now does."""
_ROUNDS_AHEAD = 48
"""Catching up on a long text is expected to serve this many rounds."""
_USUAL_BACKLOG = 4


def doubt(node: Node) -> float:
    """The chance that the token after this node has not been proposed yet."""
    odds = 1.0
    for _, evidence in node.proposals or ():
        odds += evidence.odds
    return 1 / odds


def favourite(proposals: list[Proposal]) -> int | None:
    odds: dict[int, float] = {}
    for token, evidence in proposals:
        odds[token] = odds.get(token, 0.0) + evidence.odds
    return max(odds, key=odds.__getitem__, default=None)


class Account:
    def __init__(self, gain: float, first_seconds: float, deeper_seconds: float, row_seconds: float) -> None:
        self.gain = gain
        """Tokens that it has added, over the doubt of the nodes where it was asked."""
        self._weight = _PRIOR_WEIGHT
        self._seconds = {True: first_seconds, False: deeper_seconds}
        self._row_seconds = row_seconds
        self._savings = 0.0
        self.added, self.staked = 0, 0.0
        self.tries: list[int] = []
        self.hits: list[int] = []
        """By depth: how often its own first choice was the target's."""

    def is_worth(self, stake: float, is_first: bool, backlog: int, rate: float) -> bool:
        """`stake` is the doubt that it could remove, and `rate` the tokens that a second gives otherwise."""
        catching_up = self._row_seconds * backlog
        usual = min(catching_up, self._row_seconds * _USUAL_BACKLOG)
        if stake * self.gain >= rate * (self._seconds[is_first] + usual + (catching_up - usual) / _ROUNDS_AHEAD):
            return True
        if is_first:
            self._savings += _PROBING_SHARE
            if self._savings >= rate * (self._seconds[True] + catching_up):
                self._savings = 0.0
                return True
        return False

    def spend(self, seconds: float, is_first: bool, rows: int) -> None:
        """One stall, or a long catching up, moves the estimate only a little."""
        expected = self._seconds[is_first]
        own = min(max(seconds - self._row_seconds * rows, expected / 2), expected * 2)
        self._seconds[is_first] += 0.1 * (own - expected)

    def earn(self, added: int, stake: float) -> None:
        self.added, self.staked = self.added + added, self.staked + stake
        self._weight = max(self._weight * _FADING, _PRIOR_WEIGHT) + stake
        self.gain += (added - self.gain * stake) / self._weight

    def count(self, depth: int, is_hit: bool) -> None:
        if depth == len(self.tries):
            self.tries.append(0)
            self.hits.append(0)
        self.tries[depth] += 1
        self.hits[depth] += is_hit
