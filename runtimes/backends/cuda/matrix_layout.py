"""The sizes of a packed matrix, as kernels/cuda/matrix.cuh lays it out and weights.cuh reads it."""

from typing import NamedTuple

from edgekit.runtimes.backends.cuda.arguments import CHUNK
from edgekit.runtimes.backends.cuda.compiler import Variant
from edgekit.runtimes.backends.cuda.kernels import blocks_for
from edgekit.runtimes.backends.kernel_formats import code_kind, offset_kind, scale_kind
from edgekit.runtimes.ir.elements import FP4, IQ4
from edgekit.runtimes.ir.formats import SUPER_BLOCK, WeightFormat
from edgekit.runtimes.ir.graph import Experts


class Records(NamedTuple):
    """A line's scales or factors. A lane loads one record of both its lines at once."""

    records: int
    in_record: int
    item_bytes: int

    @property
    def tile_bytes(self) -> int:
        return 16 * self.records * self.in_record * self.item_bytes


class Shape(NamedTuple):
    """All that a matmul's speed depends on, apart from its rows."""

    format: WeightFormat
    tiles: int
    chunks: int
    experts: Experts | None = None

    @property
    def own_tiles(self) -> int:
        """Those of one expert, or else all."""
        return self.tiles // self.experts.total if self.experts else self.tiles

    @property
    def active_tiles(self) -> int:
        """Those that one row is multiplied by."""
        return self.own_tiles * (self.experts.chosen if self.experts else 1)

    @property
    def scales(self) -> Records:
        form = self.format
        if not form.group_size:
            return Records(0, 0, 0)
        records, groups = (
            blocks_for(self.chunks * CHUNK, max(form.group_size, CHUNK)),
            blocks_for(CHUNK, form.group_size),
        )
        return Records(records, groups * _items(form), blocks_for(form.scale_type.bits, 8))

    @property
    def factors(self) -> Records:
        if self.format.scale_type.is_integer:
            return Records(blocks_for(self.chunks * CHUNK, SUPER_BLOCK), _items(self.format), 2)
        return Records(int(self.format.scale_type.is_coded), 1, 4)

    @property
    def part_bytes(self) -> list[int]:
        """Of its codes, scales and factors."""
        codes = 16 * self.chunks * CHUNK * self.format.bits // 8
        return [self.tiles * size for size in (codes, self.scales.tile_bytes, self.factors.tile_bytes)]


def chunk_words(form: WeightFormat) -> int:
    """What a lane holds of a tile's chunk: its codes, and then all its pair's scales and any super-block's factors."""
    chunk = Shape(form, 1, 1)
    return form.bits + (chunk.scales.tile_bytes + chunk.factors.tile_bytes * form.scale_type.is_integer) // 32


def is_interleaved(form: WeightFormat) -> bool:
    return form.bits < 8 and form.element is not IQ4


def format_defines(form: WeightFormat) -> dict[str, int]:
    kinds = {"CODE_KIND": code_kind(form), "SCALE_KIND": scale_kind(form), "OFFSET_KIND": offset_kind(form)}
    return {"BITS": form.bits, "GROUP": form.group_size, **kinds, "IS_FP4": int(form.element is FP4)}


def embed_variant(form: WeightFormat) -> Variant:
    return Variant.of("embed.cu", **format_defines(form))


def _items(form: WeightFormat) -> int:
    return 1 + (form.has_offsets or form.has_zero_points)
