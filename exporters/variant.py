"""An export's options, parsed: each variant's precision, size and pruning, and the calibration text."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from edgekit.errors import InputError
from edgekit.exporters.calibration.text import LEAST_CALIBRATION_TOKENS, UserText
from edgekit.exporters.export_options import ExportOptions, VariantOptions
from edgekit.exporters.quantization.precision import Precision
from edgekit.runtimes.bundle.manifest import SPARSE, TENSORRT
from edgekit.runtimes.option_checks import check_choice, check_integer, parse_size
from edgekit.runtimes.option_specs import checked, declared

CALIBRATION_TOKENS = 32_768
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)


@dataclass(frozen=True)
class Pruning:
    depth: float = 0.0
    """The share of the layers to drop."""
    experts: float = 0.0
    """The share of each layer's routed experts to drop."""
    width: float = 0.0
    """The share of the other layers' weights to remove."""
    sparse: bool = False

    @classmethod
    def parse(cls, prune: object) -> "Pruning":
        amounts: dict[str, Any] = {}
        for item in prune if isinstance(prune, Sequence) and not isinstance(prune, str) else [prune]:
            method, _, amount = str(item).partition(":")
            if item != SPARSE and method not in ("depth", "experts", "width"):
                raise InputError(f"prune must be depth:SHARE, experts:SHARE, width:SHARE or {SPARSE}, not {item!r}.")
            if (key := "sparse" if item == SPARSE else method) in amounts:
                raise InputError(f"prune names {SPARSE if item == SPARSE else method} twice.")
            amounts[key] = item == SPARSE or _share(method, amount)
        return cls(**amounts)

    def __bool__(self) -> bool:
        return bool(self.depth or self.experts or self.width or self.sparse)

    def as_options(self) -> list[str]:
        shares = {"depth": self.depth, "experts": self.experts, "width": self.width}
        return [f"{method}:{share}" for method, share in shares.items() if share] + [SPARSE] * self.sparse


def _share(method: str, amount: str) -> float:
    with suppress(ValueError):
        if 0 < (share := float(amount)) < 1:
            return share
    raise InputError(f"The share to prune must lie between 0 and 1, as in {method}:0.2. It is {amount!r}.")


@dataclass(frozen=True)
class Calibration:
    text: UserText | None
    """Without it, the model writes its own."""
    wanted_tokens: int | None
    is_asked_for: bool

    def __post_init__(self) -> None:
        check_integer("calibration_tokens", self.tokens, LEAST_CALIBRATION_TOKENS)

    @property
    def tokens(self) -> int:
        return CALIBRATION_TOKENS if self.wanted_tokens is None else self.wanted_tokens


@dataclass(frozen=True)
class Variant:
    precision: Precision
    pruning: Pruning
    max_size: int | None
    is_refitted: bool
    """Whether its weights are fitted to calibration data, and not just rounded to nearest."""
    names_quant: bool

    @classmethod
    def read(cls, options: ExportOptions) -> "Variant":
        quant, group_size, max_size = options["quant"], options["group_size"], options["max_size"]
        calibrate, for_tensorrt = options["calibrate"] is not None, options["format"] == TENSORRT
        if max_size is not None and (quant, group_size) != (None, None):
            raise InputError("max_size chooses the precision of each matrix, so quant and group_size cannot be set.")
        precision = Precision("int4" if quant is None else quant, group_size, options["head_quant"], for_tensorrt)
        pruning = Pruning.parse(() if options["prune"] is None else options["prune"])
        size = None if max_size is None else parse_size("max_size", max_size)
        calibrates = precision.is_quantized and (calibrate or bool(pruning) or size is not None)
        return cls(precision, pruning, size, calibrates or bool(pruning.width) or pruning.sparse, quant is not None)

    @property
    def needs_text(self) -> bool:
        return self.is_refitted or bool(self.pruning)

    @property
    def widens(self) -> bool:
        return self.names_quant and self.precision.quant in ("fp16", "fp32")

    def for_import(self, calibrate: bool) -> "Variant":
        """The variant for an already quantized checkpoint, which is requantized only on request."""
        if (calibrate and not self.pruning) or self.max_size is not None or self.pruning.width or self.pruning.sparse:
            raise InputError(
                "The checkpoint is already quantized, and this would round it again. Of calibration, sizes and "
                "pruning, only `--prune depth` and `experts` apply to it. Export the float model for the others."
            )
        if self.precision.group_size and not self.names_quant:
            raise InputError("The checkpoint is already quantized, and keeps its own group size.")
        precision = self.precision if self.names_quant else replace(self.precision, quant="fp16")
        return replace(self, precision=precision, is_refitted=False)

    def as_options(self) -> dict[str, Any]:
        """The options that the manifest records."""
        chosen = {"prune": self.pruning.as_options(), "max_size": self.max_size}
        return asdict(self.precision) | {key: value for key, value in chosen.items() if value}


Variants = dict[str, Variant]


def read_variants(options: ExportOptions) -> Variants:
    """The variants, whose own settings replace the common ones. Without any there is one, which has no name."""
    if (variants := options["variants"]) is None:
        return {"": Variant.read(options)}
    if not isinstance(variants, Mapping) or not variants:
        raise InputError("variants must map names to settings, such as {'small': {'max_size': '200MB'}}.")
    for name, settings in variants.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise InputError(f"A variant's name is a folder's, of letters, digits, '.', '_' and '-'. Not {name!r}.")
        if not isinstance(settings, Mapping):
            raise InputError(f"The variant {name} must have settings by name, not {settings!r}.")
        for key in settings:
            check_choice(f"A setting of the variant {name}", key, [*declared(VariantOptions)])
    merged = {name: {**options, **_displaced(own), **own} for name, own in variants.items()}
    return {name: Variant.read(checked(ExportOptions, each)) for name, each in merged.items()}


def _displaced(own: Mapping[str, Any]) -> dict[str, None]:
    """The common options that a variant clears, since a size and a precision exclude each other."""
    if "max_size" in own:
        return {"quant": None, "group_size": None}
    return {"max_size": None} if own.keys() & {"quant", "group_size"} else {}
