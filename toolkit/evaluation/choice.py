"""Which of the evaluated bundles to ship, and why."""

from collections.abc import Callable
from typing import Any, NamedTuple

Row = dict[str, Any]
_SMALL_KL = 0.05
"""With no limit and no questions, a bundle that diverges by this little is taken to be as good as the best."""
_SAME_SPEED = 1.05


class _Bar(NamedTuple):
    wording: str
    is_cleared: Callable[[Row], bool]


def choose(rows: list[Row], max_kl: float | None, min_accuracy: float | None, by_answer: bool) -> dict[str, Any]:
    """The fastest bundle that is good enough. `bundle` is None if none is within the user's limits.

    With `by_answer` the speed is that of whole answers, since a damaged model that loops makes many tokens a second.
    """
    bars = []
    if max_kl is not None:
        bars.append(_kl_bar(max_kl))
    if min_accuracy is not None:
        bars.append(_accuracy_bar(min_accuracy))
    if not (good := _clearing(rows, bars)):
        return {"bundle": None, "reason": f"no bundle has {_wording(bars)}", "is_good_enough": False}
    best = max((row["exact_match"] for row in good if row["exact_match"]), key=lambda x: x["share"], default=None)
    # A bar that no right answer is needed to clear would pass the most damaged bundle, as on chats in free prose.
    if min_accuracy is None and best and best["share"] > best["standard_error"]:
        wording = f"an exact match within one standard error of the best, {best['share']:.0%}"
        bars.append(_accuracy_bar(best["share"] - best["standard_error"])._replace(wording=wording))
    elif not bars:
        bars.append(_kl_bar(_SMALL_KL))
        if not _clearing(rows, bars):
            closest = min(rows, key=_divergence)
            reason = f"no bundle has {_wording(bars)}, and its {_divergence(closest):.2g} is the least"
            return {"bundle": closest["name"], "reason": reason, "is_good_enough": False}
    good = _clearing(good, bars)

    def seconds(row: Row) -> float:
        speed = row["speed"]
        return float(speed["seconds_per_answer"] if by_answer else 1 / (speed["speculative"]["tokens_per_second"] or 1))

    fastest = [row for row in good if seconds(row) <= min(map(seconds, good)) * _SAME_SPEED]
    rank = "only one" if len(good) == 1 else "fastest" if len(fastest) == 1 else "smallest of the fastest"
    reason = f"it is the {rank} with {_wording(bars)}"
    return {"bundle": min(fastest, key=lambda row: row["bytes"])["name"], "reason": reason, "is_good_enough": True}


def _kl_bar(most: float) -> _Bar:
    return _Bar(f"a KL divergence of at most {most:g}", lambda row: _divergence(row) <= most)


def _divergence(row: Row) -> float:
    """The larger of that on text and any about pictures."""
    return float(max(row["kl_divergence"], row.get("pictures", row)["kl_divergence"]))


def _accuracy_bar(least: float) -> _Bar:
    return _Bar(f"an exact match of at least {100 * least:g}%", lambda row: row["exact_match"]["share"] >= least)


def _clearing(rows: list[Row], bars: list[_Bar]) -> list[Row]:
    return [row for row in rows if all(bar.is_cleared(row) for bar in bars)]


def _wording(bars: list[_Bar]) -> str:
    return " and ".join(bar.wording for bar in bars)
