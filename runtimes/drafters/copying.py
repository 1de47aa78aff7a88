"""Follows a passage that the model is copying from earlier in its text, through the edits that it makes."""

from typing import TypeAlias

from edgekit.runtimes.drafters.contract import Node

Place: TypeAlias = tuple[int, int, int]
"""The position that would be copied next, the tokens copied in a row, and the new ones written since."""
NOWHERE = (0, 0, 0)
ANCHOR = 3
"""So many tokens that match start a copy."""
_LONGEST_DELETION, _LONGEST_INSERTION = 16, 6


class CopyTracker:
    def __init__(self) -> None:
        self.text: list[int] = []
        self.place = NOWHERE
        """After the committed text."""
        self._after: dict[int, int] = {}
        """By the hash of ANCHOR tokens: the position that last followed them."""
        self._length = 0
        """Of the text that it has taken in. The list may be ahead of that, or a token behind."""
        self._drafted: dict[Node, Place] = {}

    def begin(self, text: list[int], known: int) -> None:
        """Takes a prompt whose first `known` tokens are those of the text before."""
        if known < len(self.text):  # the rest of that text has replaced positions of the part that stays
            self._after, known = {}, 0
        self.text, self._length, self.place = text, len(text), NOWHERE
        for end in range(max(known, ANCHOR), len(text)):
            self._after[hash(tuple(text[end - ANCHOR : end]))] = end

    def commit(self, path: list[Node], committed: list[int]) -> None:
        self._drafted.clear()
        for node, token in zip(path, committed, strict=True):
            self.place = self._advance(self.place, (*node.recent[1 - ANCHOR :], token))
            self._after[hash(node.recent[-ANCHOR:])] = self._length
            self._length += 1

    def place_after(self, node: Node) -> Place:
        if not node.parent:
            return self.place
        place = self._drafted[node] = self._advance(self._drafted.get(node.parent, self.place), node.recent[-ANCHOR:])
        return place

    def _advance(self, place: Place, latest: tuple[int, ...]) -> Place:
        position, copied, inserted = place
        ahead = self.text[position : min(position + _LONGEST_DELETION, self._length)] if position else ()
        if ahead and ahead[0] == latest[-1]:
            return position + 1, 1 if inserted else copied + 1, 0
        if found := self._after.get(hash(latest)):
            return found, ANCHOR, 0
        if latest[-1] in ahead:
            return position + ahead.index(latest[-1]) + 1, 1, 0
        return (position, copied, inserted + 1) if ahead and inserted < _LONGEST_INSERTION else NOWHERE
