"""The cost model of a round: its time for each tree size, from the device's profile and from the rounds so far."""

from edgekit.profiles.profile import Profile
from edgekit.runtimes.decoding.expert_costs import ExpertCosts
from edgekit.runtimes.drafters.cost_benefit import DraftCost

_CONTEXT_STEP = 64
_SMALL_TREE = 4
_CALL_SECONDS = 1e-4  # of Python, around a draft graph
_STALE_ROUNDS = 12
"""A size that has not been timed for longer may have changed unseen."""
_REFRESH_ROUNDS = 8
_RETRY_ROUNDS = 24


class Planner:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._profiled: dict[int, list[float]] = {}
        self._costs: dict[int, list[float]] = {}
        """Both by context, in steps of _CONTEXT_STEP."""
        self.largest = profile.tree_sizes[-1]
        self._groups = [(size - 1).bit_length() for size in range(1, self.largest + 1)]
        """Sizes are corrected in groups (1, 2, 3 to 4, 5 to 8...), since a lower clock slows large trees most."""
        self._slowdowns = [1.0] * (self._groups[-1] + 1)
        """Each group's verify time over the profile's. In simulation they earn 8% on a throttling CPU."""
        self._experts = ExpertCosts(profile)
        self._timed_at = [0] * len(self._slowdowns)
        self._round = 0
        self._host_seconds = 0.0
        """The rest of a plain round."""
        self._node_seconds = 0.0
        """What drafting and committing add for each drafted node."""
        self._tokens, self._seconds = 1.2, profile.seconds[0]
        self.rate = self._tokens / self._seconds
        """Recent tokens a second."""
        self.draft_costs: dict[str, DraftCost] = {}

    def costs(self, context: int) -> list[float]:
        """Seconds for a whole round with 1, 2, 3... nodes, of all its requests together."""
        bucket = context // _CONTEXT_STEP
        if bucket not in self._costs:
            slowdowns = self._slowdowns
            if self._round % _RETRY_ROUNDS == 0:  # for one round, so that a size that once looked slow is tried again
                slowdowns = [min(slowdowns)] * len(slowdowns)
            times = self._experts.expected(self._times(bucket))
            self._costs[bucket] = [
                seconds * slowdowns[group] + self._host_seconds + drafted * self._node_seconds
                for drafted, (seconds, group) in enumerate(zip(times, self._groups, strict=True))
            ]
        return self._costs[bucket]

    def node_price(self, context: int) -> float:
        """The tokens that the time to verify one more node would otherwise bring."""
        costs = self.costs(context)[:_SMALL_TREE]
        return (costs[-1] - costs[0]) / (len(costs) - 1) * self.rate if len(costs) > 1 else 1.0

    def predict(self, share: float) -> tuple[float, float]:
        """Seconds to run a graph with this share of the target's weights, and to add a row to the run."""
        seconds = self._profile.seconds
        return share * seconds[0] + _CALL_SECONDS, share * seconds[-1] / self.largest

    def observe(
        self, size: int, context: int, verify_seconds: float, other_seconds: float, experts_read: int = 0
    ) -> None:
        """Corrects the costs from one round. A stall, however long, moves each only so far."""
        group, slowdowns = self._groups[size - 1], self._slowdowns
        profiled = self._times(context // _CONTEXT_STEP)[size - 1]
        if experts_read:
            profiled = self._experts.observe(size, experts_read, profiled)
        predicted = profiled * slowdowns[group]
        now = self._round = self._round + 1
        error, is_stale = verify_seconds / predicted, now - self._timed_at[group] > _STALE_ROUNDS
        if is_stale:  # a faster time is believed at once, and a slower one may have been a stall
            slowdowns[group] *= min(error, min(error, 4.0) ** 0.7)
        else:
            slowdowns[group] *= 1 + 0.3 * (error - 1) / (error + 1)
        self._timed_at[group] = now

        other_seconds = min(other_seconds, size * predicted)
        if size == 1:
            self._host_seconds += 0.1 * (other_seconds - self._host_seconds)
        elif other_seconds > self._host_seconds:
            self._node_seconds += 0.2 * ((other_seconds - self._host_seconds) / (size - 1) - self._node_seconds)

        if is_stale or now % _REFRESH_ROUNDS == 1 or now % _RETRY_ROUNDS == 0:
            self._node_seconds *= 0.985  # plain rounds do not measure it, so it fades until drafts are tried again
            self._costs.clear()

    def observe_rate(self, tokens: int, seconds: float) -> None:
        self._tokens += 0.05 * (tokens - self._tokens)
        self._seconds += 0.05 * (min(seconds, 4 * self._seconds) - self._seconds)
        self.rate = self._tokens / self._seconds

    def _times(self, bucket: int) -> list[float]:
        if bucket not in self._profiled:
            self._profiled[bucket] = self._profile.step_seconds(bucket * _CONTEXT_STEP + _CONTEXT_STEP // 2)
        return self._profiled[bucket]


class FixedPlanner(Planner):
    """Fills trees up to one size and asks every drafter, whatever it costs. For judging drafters on any device."""

    def __init__(self, size: int) -> None:
        sizes, seconds = list(range(1, size + 1)), [1.0] * size
        super().__init__(Profile("", "", "", 1, "", 1.0, sizes, seconds, 1, seconds))
        self.rate = 0.0

    def costs(self, context: int) -> list[float]:
        return self._profile.seconds

    def observe_rate(self, tokens: int, seconds: float) -> None:
        pass
