"""The tokenizer, the chat template and the stop tokens, gathered from files that may disagree."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from edgekit.errors import CheckpointError
from edgekit.exporters.config import Config, read_json
from edgekit.exporters.source import Source


@dataclass(frozen=True)
class TokenizerFiles:
    tokenizer: Tokenizer
    tokenizer_json: bytes
    chat_template: bytes | None
    special_tokens: dict[str, str]
    stop_tokens: list[int]

    @classmethod
    def read(cls, source: Source, config: Config) -> "TokenizerFiles":
        path = source.require("tokenizer.json", "Saving the tokenizer with transformers writes one.")
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{path} is not a valid tokenizer: {error}.") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        settings = _optional_json(source, "tokenizer_config.json")
        special_tokens = _special_tokens(_optional_json(source, "special_tokens_map.json")) | _special_tokens(settings)

        # Any one of the three may be alone in naming the token that ends a turn.
        stop_tokens = _token_ids(config.values.get("eos_token_id"))
        stop_tokens += _token_ids(_optional_json(source, "generation_config.json").get("eos_token_id"))
        stop_tokens += _token_ids(tokenizer.token_to_id(special_tokens.get("eos_token", "")))
        return cls(
            tokenizer, path.read_bytes(), _chat_template(source, settings), special_tokens, sorted(set(stop_tokens))
        )

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text).ids) or [0]


def _optional_json(source: Source, name: str) -> dict[str, Any]:
    return read_json(path) if (path := source.find(name)) else {}


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in settings.items()}
    return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}


def _token_ids(value: object) -> list[int]:
    ids: list[Any] = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) is int for token in ids):
        raise CheckpointError(f"eos_token_id must be a token id or a list of them, not {value!r}.")
    return ids


def _chat_template(source: Source, settings: dict[str, Any]) -> bytes | None:
    if path := source.find("chat_template.jinja"):
        return path.read_bytes()
    template = settings.get("chat_template")
    if isinstance(template, list):  # several, by name
        defaults = (item for item in template if isinstance(item, dict) and item.get("name") == "default")
        template = next(defaults, {}).get("template")
    return template.encode() if isinstance(template, str) else None
