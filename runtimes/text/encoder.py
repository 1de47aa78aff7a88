"""Tokenizes without holding the GIL, and without the memory that a text far beyond the context would take."""

from tokenizers import Tokenizer

from edgekit.errors import InputError

_CHUNK = 1 << 14
"""Characters. The library takes some hundreds of bytes for each one that it has in hand."""
_CUT_ERROR = 16  # the most tokens that cutting a text in two is taken to add


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The prompt is not valid Unicode: it holds {text[error.start]!r}.") from error
    # Of the library's calls, only those for batches release the GIL.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def rough_length(tokenizer: Tokenizer, text: str) -> int:
    """The text's tokens, counted in chunks. Beyond one chunk the count is a little high."""
    return sum(len(encode(tokenizer, text[start : start + _CHUNK])) for start in range(0, len(text), _CHUNK))


def surely_exceeds(tokenizer: Tokenizer, text: str, most: int) -> bool:
    """Whether the text has more tokens than `most`. It reads no further than it must."""
    count = 0
    for start in range(0, len(text), _CHUNK) if len(text) > max(most, _CHUNK) else ():
        if (count := count + len(encode(tokenizer, text[start : start + _CHUNK])) - _CUT_ERROR) > most:
            return True
    return False
