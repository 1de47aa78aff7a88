"""A prompt's pictures, resized and cut as the model takes them, and their places among its tokens."""

import hashlib
import math
import os
import threading
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from edgekit.errors import InputError
from edgekit.runtimes.backends.picture_tokens import PictureToken
from edgekit.runtimes.bundle.vision import VisionSpec
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.text.conversations import Conversation
from edgekit.runtimes.text.picture_parts import PictureSource, expanded, take_pictures
from edgekit.runtimes.text.prompts import TextCodec
from edgekit.runtimes.text.tools import Tools
from edgekit.runtimes.vision.images import as_rgb, open_picture, read_file
from edgekit.runtimes.vision.layouts import Layout, lay_out
from edgekit.runtimes.vision.recent import Recent

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PICTURES, MOST_PROMPT_PIXELS, LOW_DETAIL_TOKENS = 64, 400_000_000, 128
_KEPT_BYTES = 32 << 20


class Picture(NamedTuple):
    layout: Layout
    tiles: list[Array]
    """The pixels for each run of the encoder."""
    key: str
    """A hash of those."""
    source: tuple[int, int, int]
    """The width, the height and the limit of tokens that it was laid out from."""

    @property
    def nbytes(self) -> int:
        return sum(tile.nbytes for tile in self.tiles)


class SavedPicture(NamedTuple):
    """As a saved prefix holds it."""

    source: tuple[int, int, int]
    tiles: Array


class Placed(NamedTuple):
    picture: Picture
    positions: Array
    """That of each of its rows in the prompt. Some families put other tokens between them."""


class _Opened(NamedTuple):
    """A picture of which only the header has been read."""

    image: "Image"
    name: str
    limit: int
    key: Hashable


def check_count(pictures: int) -> None:
    if pictures > MOST_PICTURES:
        raise InputError(f"The prompt has {pictures} pictures, and the limit is {MOST_PICTURES}.")


def with_layouts(text: str, pictures: list[Picture | None]) -> str:
    """The text with each picture's mark written out as its rows."""
    return expanded(text, lambda number: picture.layout.text if (picture := pictures[number]) else "")


class PictureReader:
    def __init__(self, spec: VisionSpec, limit: int) -> None:
        self.spec, self._limit = spec, limit
        self._recent = Recent[Picture](_KEPT_BYTES)
        """By their files' hashes, since a chat sends its earlier pictures again with each turn."""
        self._decoding = threading.Lock()  # a large picture takes hundreds of megabytes until it is resized

    def read_all(
        self, sources: Sequence[PictureSource], room: float, scope: str | None, may_drop: bool = False
    ) -> list[Picture | None]:
        """All are None if they fill `room` rows, or with `may_drop` only the earliest. With no scope, none is kept."""
        if not may_drop:
            check_count(len(sources))
        found: list[Picture | _Opened] = []
        while room > 0 and len(found) < min(len(sources), MOST_PICTURES):
            number = len(sources) - len(found)
            found.append(last := self._open(sources[number - 1], f"Picture {number}", scope))
            room -= (
                last.layout if isinstance(last, Picture) else lay_out(self.spec, *last.image.size, last.limit)
            ).rows
        if room <= 0 and not may_drop:
            found = []
        if (pixels := sum(math.prod(x.image.size) for x in found if isinstance(x, _Opened))) > MOST_PROMPT_PIXELS:
            raise InputError(
                f"The prompt's pictures have {pixels:,} pixels, and the limit is {MOST_PROMPT_PIXELS:,}. Shrink them."
            )
        pictures: list[Picture | None] = [None] * (len(sources) - len(found))
        while found:  # each is let go once it is decoded
            last = found.pop()
            pictures.append(self._decode(last))
        return pictures

    def encode_chat(self, codec: TextCodec, chat: Conversation, image: object) -> tuple[list[int], list[Placed]]:
        """A prompt with one picture, before the user's last text."""
        prompt, sources = take_pictures(chat.prompt, [image])
        pictures = self.read_all(sources, math.inf, "")
        text = codec.render_chat(prompt, None, {}, Tools(chat.tools, "auto").described).text
        tokens = codec.control_tokens.encode(with_layouts(text, pictures))
        return tokens, self.place(codec, tokens, [*filter(None, pictures)])

    def place(self, codec: TextCodec, tokens: list[int], pictures: list[Picture]) -> list[Placed]:
        """Gives the pictures the prompt's placeholders in turn, and replaces those by tokens that name the pixels."""
        found = np.flatnonzero(np.array(tokens) == codec.tokenizer.token_to_id(self.spec.placeholder))
        if len(found) != sum(picture.layout.rows for picture in pictures):
            raise InputError(f"The prompt has {self.spec.placeholder} where it has no picture.")
        return self.place_at(found, tokens, pictures)

    def place_at(self, found: Array, tokens: list[int], pictures: list[Picture]) -> list[Placed]:
        """`found` has the position of each of their rows."""
        placed = []
        for picture in pictures:
            positions, found = np.split(found, [picture.layout.rows])
            token = PictureToken(self.spec.row_token, picture.key, int(positions[-1] - positions[0]) + 1)
            for position in positions.tolist():
                tokens[position] = token
            placed.append(Placed(picture, positions))
        return placed

    def restore(self, saved: SavedPicture) -> Picture | None:
        """None if this model, with its limit of tokens, would cut the picture otherwise."""
        width, height, limit = saved.source
        layout = lay_out(self.spec, width, height, min(limit, self._limit))
        across, down = (tokens * self.spec.token_side for tokens in layout.grid)
        fits = saved.tiles.shape == (layout.runs, down, across, 3) and saved.tiles.dtype == np.uint8
        return _keyed(layout, list(saved.tiles), saved.source) if fits else None

    def _open(self, source: PictureSource, name: str, scope: str | None) -> Picture | _Opened:
        limit = min(self._limit, LOW_DETAIL_TOKENS) if source.is_low_detail else self._limit
        if isinstance(source.image, str | os.PathLike):
            name += f" ({os.fspath(source.image)[:200]})"
        content = read_file(source.image, name)
        key = None if content is None or scope is None else (scope, limit, hashlib.sha256(content).digest())
        if key and (known := self._recent.get(key)):
            return known
        return _Opened(open_picture(source.image if content is None else content, name), name, limit, key)

    def _decode(self, found: Picture | _Opened) -> Picture:
        if isinstance(found, Picture):
            return found
        with self._decoding:
            picture = self._cut(as_rgb(found.image, found.name), found.limit)
        if found.key:
            self._recent.put(found.key, picture)
        return picture

    def _cut(self, image: "Image", limit: int) -> Picture:
        spec, source = self.spec, (*image.size, limit)
        layout = lay_out(spec, *source)
        for size in layout.sizes:
            image = image.resize(size, spec.resample)
        (across, down), side = layout.tiles, layout.grid[0] * spec.token_side
        corners = ((column * side, row * side) for row in range(down) for column in range(across))
        parts = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        tiles = [np.asarray(part) for part in (*parts, image.resize((side, side), spec.resample) if parts else image)]
        return _keyed(layout, tiles, source)


def _keyed(layout: Layout, tiles: list[Array], source: tuple[int, int, int]) -> Picture:
    digest = hashlib.sha256(repr((layout.grid, layout.tiles)).encode())
    for tile in tiles:
        digest.update(tile.data)
    return Picture(layout, tiles, digest.hexdigest(), source)
