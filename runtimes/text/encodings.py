"""Text files as editors save them."""

import codecs
from pathlib import Path

from edgekit.errors import InputError


def encoding_of(start: bytes) -> str:
    """UTF-8, or UTF-16 with a byte-order mark."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def decode_text(data: bytes, origin: object) -> str:
    """Line ends become newlines."""
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise InputError(f"{origin}, line {line}: this is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{origin} holds zero bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
