"""A GGUF file's tokenizer, chat templates, stop tokens and sampling settings, in the forms that a checkpoint has."""

import re
from typing import Any

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from edgekit.errors import CheckpointError
from edgekit.exporters.sources.gguf.model_file import ModelFile
from edgekit.exporters.sources.gguf.pre_tokenizers import PRE_TOKENIZERS

_KEY, _SPACE = "tokenizer.ggml.", "\N{LOWER ONE EIGHTH BLOCK}"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"}
_ENDS |= {"<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"}
"""A file has room for one end token of a checkpoint's list, so the others are known by their text."""
_HARMONY_ENDS = {"<|return|>", "<|call|>"}
"""gpt-oss's. Its <|end|> closes one message of an answer, such as the reasoning."""
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_LONGEST_MERGED = 256


class _Vocabulary:
    def __init__(self, file: ModelFile) -> None:
        self.file, self.model = file, file.settings.values.get(f"{_KEY}model")
        self.tokens: list[str] = self.listed("tokens", str)
        self.types = self.listed("token_type", int, len(self.tokens)) or [_NORMAL] * len(self.tokens)
        # The converter pads the list to the embedding's height.
        while self.tokens and self.types[-1] == _UNUSED and re.fullmatch(r"\[PAD\d+]", self.tokens[-1]):
            del self.tokens[-1], self.types[-1]

    def listed(self, key: str, kind: type, count: int | None = None) -> list[Any]:
        try:
            items: list[Any] = msgspec.convert(self.file.settings.values.get(_KEY + key, []), list[kind])  # type: ignore[valid-type]
        except msgspec.ValidationError as error:
            raise CheckpointError(f"In {self.file.name}, {_KEY}{key} is not valid: {error}.") from error
        if items and count is not None and len(items) < count:
            raise CheckpointError(f"In {self.file.name}, {_KEY}{key} is shorter than the list of tokens.")
        return items[:count]

    def flag(self, key: str, default: bool) -> bool:
        return self.file.settings.flag(_KEY + key, default)

    def id_of(self, role: str) -> int | None:
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self.model == "llama" else {}
        token = self.file.settings.values.get(f"{_KEY}{role}_token_id", usual.get(role))
        return token if type(token) is int and 0 <= token < len(self.tokens) else None

    def ids(self) -> dict[str, int]:
        ids: dict[str, int] = {}
        for token, text in enumerate(self.tokens):  # a text that repeats could not be told from the first
            ids[text if text and text not in ids else f"[PAD{token}]"] = token
        return ids

    def merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        pairs = [(merge[:at], merge[at + 1 :]) for merge in self.listed("merges", str) for at in [merge.find(" ", 1)]]
        if odd := next((pair for pair in pairs if not ids.keys() >= {*pair, "".join(pair)}), None):
            raise CheckpointError(f"{self.file.name} merges {odd[0]!r} and {odd[1]!r}, and lacks a token for that.")
        return pairs


def build_tokenizer(file: ModelFile) -> Tokenizer:
    vocabulary = _Vocabulary(file)
    if vocabulary.model not in ("gpt2", "llama", "gemma4") or not vocabulary.tokens:
        raise CheckpointError(
            f"The tokenizer of {file.name} is {vocabulary.model!r}, with {len(vocabulary.tokens)} tokens. "
            "Only byte-level BPE ('gpt2') and SentencePiece's BPE ('llama', 'gemma4') are supported."
        )
    tokenizer, adds_bos = _byte_level(vocabulary) if vocabulary.model == "gpt2" else (_sentencepiece(vocabulary), True)
    if (bos := vocabulary.id_of("bos")) is not None and vocabulary.flag("add_bos_token", adds_bos):
        opening = {"id": "bos", "ids": [bos], "tokens": [vocabulary.tokens[bos]]}
        tokenizer.post_processor = processors.TemplateProcessing("bos $A", "bos $A bos $B", [opening])
    return tokenizer


def _byte_level(vocabulary: _Vocabulary) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether its kind adds BOS."""
    file, ids = vocabulary.file, vocabulary.ids()
    if not (rules := PRE_TOKENIZERS.get(name := str(file.settings.values.get(f"{_KEY}pre", "default")))):
        raise CheckpointError(
            f"{file.name} names the pre-tokenizer {name!r}, so it is not known how its text is split. Convert the "
            f"model again, or export its checkpoint. These are known: {', '.join(sorted(PRE_TOKENIZERS))}."
        )
    tokenizer = Tokenizer(models.BPE(ids, vocabulary.merges(ids), ignore_merges=rules.keeps_known_words))
    if vocabulary.flag("normalizer.nfc", rules.composes):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, in_bytes]), decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(text, normalized=False, special=x) for text, x in _added(vocabulary, ids)])
    return tokenizer, rules.adds_bos


def _sentencepiece(vocabulary: _Vocabulary) -> Tokenizer:
    has_prefix = vocabulary.flag("add_space_prefix", vocabulary.model == "llama")
    if not has_prefix:  # the converter has put spaces into Gemma's tokens for indentation
        vocabulary.tokens = [text.replace(" ", _SPACE) if not text.strip(" ") else text for text in vocabulary.tokens]
    ids, unknown = vocabulary.ids(), vocabulary.id_of("unknown")
    merges = _merges_by_score(vocabulary, ids) if vocabulary.model == "llama" else vocabulary.merges(ids)
    named = {} if unknown is None else {"unk_token": vocabulary.tokens[unknown]}
    tokenizer = Tokenizer(models.BPE(ids, merges, fuse_unk=True, byte_fallback=True, **named))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * has_prefix + [normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * has_prefix)
    # Phi-3's markers swallow the white space after them, which files do not record.
    strips = vocabulary.file.architecture == "phi3"
    tokenizer.add_tokens(
        [
            AddedToken(
                text,
                rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
                normalized=not (has_prefix or text.strip(_SPACE)),
                special=is_special,
            )
            for text, is_special in _added(vocabulary, ids)
        ]
    )
    return tokenizer


def _added(vocabulary: _Vocabulary, ids: dict[str, int]) -> list[tuple[str, bool]]:
    """The tokens that are matched before any merge, and whether each is special."""
    kinds = ((text, vocabulary.types[token]) for text, token in ids.items())
    return [(text, kind != _USER_DEFINED) for text, kind in kinds if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)]


def _merges_by_score(vocabulary: _Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the piece with the highest score, so every cut is a merge."""
    scores = vocabulary.listed("scores", float, len(vocabulary.tokens)) or [0.0] * len(vocabulary.tokens)
    pieces = [
        text for text, token in ids.items() if vocabulary.types[token] == _NORMAL and len(text) <= _LONGEST_MERGED
    ]
    pieces.sort(key=lambda text: -scores[ids[text]])
    cuts = ((text[:at], text[at:]) for text in pieces for at in range(1, len(text)))
    return [(left, right) for left, right in cuts if left in ids and right in ids]


def tokenizer_settings(file: ModelFile) -> dict[str, Any]:
    """What tokenizer_config.json would hold. As in llama.cpp, a leading space also follows each special token."""
    vocabulary, values = _Vocabulary(file), file.settings.values
    roles = {key: vocabulary.tokens[at] for key, role in _ROLES.items() if (at := vocabulary.id_of(role)) is not None}
    templates = {
        "default": values.get("tokenizer.chat_template"),
        "tool_use": values.get("tokenizer.chat_template.tool_use"),
    }
    return roles | {"legacy": True, "chat_template": templates}


def generation_settings(file: ModelFile) -> dict[str, Any]:
    """What generation_config.json would hold."""
    vocabulary, values = _Vocabulary(file), file.settings.values
    ends = [token for role in ("eos", "eot", "eom") if (token := vocabulary.id_of(role)) is not None]
    texts = _ENDS - {"<|end|>"} | _HARMONY_ENDS if _HARMONY_ENDS.issubset(vocabulary.tokens) else _ENDS
    ends += [at for at, text in enumerate(vocabulary.tokens) if text in texts and vocabulary.types[at] != _NORMAL]
    sampling = {
        ours: values[key] for ours, theirs in _SAMPLING.items() if (key := f"general.sampling.{theirs}") in values
    }
    return sampling | {
        "do_sample": bool(sampling),
        "repetition_penalty": values.get("general.sampling.penalty_repeat"),
        "suppress_tokens": values.get(f"{_KEY}suppress_tokens"),
        "eos_token_id": ends,
    }
