"""How a byte-level BPE tokenizer splits text before it merges. A file holds only a name for that."""

from typing import NamedTuple

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(digits: str, marks: str = "") -> str:
    letters = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    return rf"{_ENDINGS}|{_LEAD}{letters}+|{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    """Each splits the pieces that the one before it left."""
    keeps_known_words: bool = False
    """Whether a piece that is a token is taken whole, whatever the merges would make of it."""
    adds_bos: bool = False
    composes: bool = False
    """Whether text is put in Unicode's NFC. This and `adds_bos` apply where the file does not say."""


_NAMES = {
    PreTokenizer((_GPT2,)): "gpt-2 phi-2",
    PreTokenizer((_DIGIT, _GPT2)): "smollm starcoder refact command-r",
    PreTokenizer((_by_words(_THREE_DIGITS),)): "dbrx",
    PreTokenizer((_by_words(_THREE_DIGITS),), True): "smaug-bpe",
    PreTokenizer((_by_words(_THREE_DIGITS),), True, True): "llama-bpe llama3 llama-v3 falcon3 lfm2",
    PreTokenizer((_by_words(_DIGIT),), composes=True): "qwen2 deepseek-r1-qwen",
    PreTokenizer((_by_words(_DIGIT, r"\p{M}"),), composes=True): "qwen35",
    PreTokenizer((_by_case(_DIGIT),), True, True): "tekken pixtral",
    PreTokenizer((_by_case(_THREE_DIGITS, f"{_ENDINGS}?"),)): "gpt-4o llama4",
    PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)): "deepseek-coder",
}
PRE_TOKENIZERS = {name: rules for rules, names in _NAMES.items() for name in names.split()}
