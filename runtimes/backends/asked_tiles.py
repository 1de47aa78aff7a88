"""The host's part of an LM head that scores only some tokens in full: the tiles that each row of a step asks for."""

from weakref import WeakKeyDictionary

from edgekit.runtimes.backends.contract import Segment
from edgekit.runtimes.backends.instruction import Instruction
from edgekit.runtimes.backends.kv_cache import Sequence


class AskedTiles:
    """A row asks for all tiles if its segment does. Beside a shortlist, it asks for those of its history's words."""

    def __init__(self, instruction: Instruction) -> None:
        self._tiles_for, self._is_selected = instruction.tiles_for, instruction.output.selected
        self._row_bytes = 4 * instruction.output.width
        self._all = (1 << 8 * self._row_bytes) - 1
        self._known: WeakKeyDictionary[Sequence, tuple[list[int], int]] = WeakKeyDictionary()
        """The tokens that each sequence had kept when last seen, and their tiles."""
        self._written: list[int] = []

    def changes(self, segments: list[Segment]) -> bytes:
        """What to write at the start of the instruction's buffer, which starts as zeros. It is usually nothing."""
        rows = [tiles for segment in segments for tiles in self._of_rows(segment)]
        if rows == self._written[: len(rows)]:
            return b""
        self._written[: len(rows)] = rows
        return b"".join(tiles.to_bytes(self._row_bytes, "little") for tiles in rows)

    def _of_rows(self, segment: Segment) -> list[int]:
        rows = segment.selected if self._is_selected else range(len(segment.tokens))
        if segment.scores_all or not self._tiles_for or not rows:
            return [self._all * segment.scores_all] * len(rows)
        sequence = segment.sequence
        tokens, tiles = self._known.get(sequence, ([], 0))
        if sequence.tokens[: len(tokens)] != tokens:
            tokens, tiles = [], 0
        tiles = self._with(tiles, sequence.tokens[len(tokens) :])
        self._known[sequence] = list(sequence.tokens), tiles
        by_row: list[int] = []
        for token, parent in zip(sequence.provisional, sequence.parents, strict=True):
            by_row.append(self._with(by_row[parent] if parent >= 0 else tiles, [token]))
        return [by_row[row - len(segment.tokens)] for row in rows]

    def _with(self, tiles: int, tokens: list[int]) -> int:
        assert self._tiles_for
        for tile in {tile for token in set(tokens) for tile in self._tiles_for(token)}:
            tiles |= 1 << tile
        return tiles
