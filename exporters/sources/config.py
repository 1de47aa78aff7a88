"""The names of a checkpoint's files, and its JSON configs, read with the type of each value checked."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from edgekit.errors import CheckpointError

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
SAFETENSORS = "model.safetensors"
MODEL_FILES = (SAFETENSORS, "pytorch_model.bin")
_Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]


def read_json(path: Path) -> dict[str, Any]:
    """A file's JSON object, which is empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} cannot be read as JSON: {error}.") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object.")
    return content


class Config:
    """Typed access to a config. A null value counts as absent, which is an error unless there is a default."""

    def __init__(self, values: dict[str, Any], file: str = CONFIG) -> None:
        self.values, self.file = values, file

    def with_defaults(self, **defaults: Any) -> "Config":
        """A copy with these values for the keys that it lacks. A null value stays null."""
        return Config(defaults | self.values, self.file)

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        kind = Annotated[int, Meta(ge=least, lt=2**31)]
        return int(self._get(key, default, kind, f"be a whole number of at least {least}"))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, _Positive, "be a positive number"))

    def numbers(self, key: str, count: int) -> list[float]:
        kind = Annotated[list[_Positive], Meta(min_length=count, max_length=count)]
        return list(self._get(key, None, kind, f"list {count} numbers above 0"))

    def integers(self, key: str) -> list[int]:
        return list(self._get(key, [], list[int], "list whole numbers"))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, bool, "be true or false"))

    def section(self, key: str) -> dict[str, Any]:
        return dict(self._get(key, {}, dict, "be an object"))

    def _get(self, key: str, default: object, kind: object, requirement: str) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        if value is None:
            raise CheckpointError(f"{self.file} lacks {key}.")
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"In {self.file}, {key} must {requirement}, not {value!r}.") from error
