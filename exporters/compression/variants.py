"""Makes each variant's model from the original. Only those that are calibrated or pruned need torch."""

import importlib.util
import logging
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from edgekit.errors import BackendError, InputError, extra_hint
from edgekit.exporters.calibration.imatrix import measure_importance, sample_text
from edgekit.exporters.calibration.store import Store
from edgekit.exporters.calibration.text import generated_passages, passages_from
from edgekit.exporters.drafts.recycling_table import most_table_bytes
from edgekit.exporters.model import Model
from edgekit.exporters.progress import Progress
from edgekit.exporters.pruning.expert_removal import KEPT_EXPERTS, without_experts
from edgekit.exporters.pruning.layer_removal import without_layers
from edgekit.exporters.quantization.precision import Precision, apply_precision, with_cache_type
from edgekit.exporters.source_model import Original
from edgekit.exporters.variant import Calibration, Variant, Variants
from edgekit.exporters.writers.bundle import count_parameters
from edgekit.runtimes.ir.elements import INT8, Array
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.validation.reference_logits import PROBE_PARENTS

if TYPE_CHECKING:
    from edgekit.exporters.compression.compressor import Compressor

_BYTES_FOR_A_CALL, _BYTES_FOR_AN_ID, _OTHER_BYTES = 400, 16, 20_000
"""Estimates: of a call in the ONNX file, of a kept expert in the manifest, and of the rest of both together."""

log = logging.getLogger("edgekit")


class BuiltVariant(NamedTuple):
    model: Callable[[int], Model]
    """Builds the model, given the bytes of `max_size` that it must leave for additions."""
    options: dict[str, Any]
    max_size: int | None = None


def too_small(wanted: int, least: int) -> InputError:
    unit, name = (10**6, "MB") if least > 2 * 10**7 else (10**3, "KB")
    return InputError(
        f"This model does not fit in {wanted / unit:g}{name}. The smallest possible is {-(-least // unit)}{name}. "
        "Pruning makes it smaller still."
    )


def require_torch() -> None:
    if not importlib.util.find_spec("torch"):
        raise BackendError(f"Calibration and pruning need torch: {extra_hint('train')}")


class VariantBuilder:
    def __init__(
        self, original: Original, variants: Variants, calibration: Calibration, is_warmed: bool, progress: Progress
    ) -> None:
        """Refuses impossible variants, before any long work."""
        self._original, self._calibration, self._progress = original, calibration, progress
        self._is_warmed = is_warmed
        if original.quant_method:
            variants = {name: variant.for_import(calibration.is_asked_for) for name, variant in variants.items()}
        self._text, self._variants = original.text, variants
        self._needs_text = any(variant.needs_text for variant in variants.values())
        if not self._needs_text and (calibration.is_asked_for or calibration.wanted_tokens):
            raise InputError("Calibration applies to integers with --calibrate, to --max-size and to --prune.")
        if self._needs_text:
            require_torch()
        self.model = original.build()
        """The float model."""
        for variant in variants.values():
            if variant.needs_text:
                self._check(variant)
        self._passages = calibration.text and passages_from(
            calibration.text(self._text.chat_template is not None),
            self._text,
            calibration.tokens,
            self.model.max_context,
        )

    def make(self, open_store: Callable[[], Store]) -> dict[str, BuiltVariant]:
        """Builds every variant. Their models read from the store, so it must outlive them."""
        if not self._needs_text:
            return {name: self._rtn(variant, {}, {}) for name, variant in self._variants.items()}
        from edgekit.exporters.compression.compressor import Compressor, identify

        store = open_store().within(identify(self.model))
        wanted, export = self._calibration.tokens, self._original.int8_bundle
        passages = self._passages or generated_passages(export, self._text, wanted, store, self._progress)
        compressor = Compressor(self.model, passages, store, self._progress)
        facts = {"calibration": {"tokens": sum(map(len, passages)), "text": "file" if self._passages else "own"}}
        return {
            name: self._compressed(compressor, variant, facts) if variant.needs_text else self._rtn(variant, {}, {})
            for name, variant in self._variants.items()
        }

    def _check(self, variant: Variant) -> None:
        from edgekit.exporters.compression.size_estimate import formats_of, least_bytes, parameter_counts, rough_shape

        model = rough_shape(self.model, variant)
        if variant.pruning.width and model.graphs[TARGET].expert_matrices:
            log.warning(
                "width:%s leaves the experts alone, and is a share of the layers' other weights. "
                "`--prune experts:SHARE` drops experts.",
                variant.pruning.width,
            )
        if variant.max_size is not None:
            least = least_bytes(parameter_counts(model), formats_of(model, variant))
            if (least := least + self._bytes_beside_weights(model)) > variant.max_size:
                raise too_small(variant.max_size, least)

    def _rtn(self, variant: Variant, removed: dict[str, Any], facts: dict[str, Any]) -> BuiltVariant:
        """`removed` are a pruned model's facts. Pruning comes last, so the rest is that of an unpruned variant."""
        model = self.model
        if self._original.quant_method and not variant.widens:
            model = self._imported
            facts = facts | {"imported": self._original.quant_method, "quant": Precision.beside(model).quant}
        narrowest = min(variant.precision.layers.bits, variant.precision.head.bits)
        importance = self._importance if narrowest < INT8.bits else {}
        quantized = apply_precision(model, variant.precision, importance)
        if dropped_layers := removed.get("dropped_layers"):
            quantized = without_layers(quantized, dropped_layers)
        if kept_experts := removed.get(KEPT_EXPERTS):
            quantized = without_experts(quantized, kept_experts)
        return BuiltVariant(lambda reserved: quantized, variant.as_options() | facts)

    def _compressed(self, compressor: "Compressor", variant: Variant, facts: dict[str, Any]) -> BuiltVariant:
        from edgekit.exporters.compression.size_estimate import formats_of, parameter_counts
        from edgekit.exporters.compression.sublayer import SublayerRecipe

        model, kept = compressor.pruned(variant)
        if not variant.is_refitted:
            return self._rtn(variant, model.facts, facts)
        model, sparse = with_cache_type(model, variant.precision.quant), variant.pruning.sparse
        recipe = SublayerRecipe({}, variant.precision.for_tensorrt, sparsifies=sparse, keeps_zeros=sparse)
        all_formats = formats_of(model if variant.pruning.width else self.model, variant)
        formats = {name: each for name, each in all_formats.items() if name in model.weights}
        candidates = compressor.compress(model, formats, recipe, kept)
        if variant.max_size is None:
            return BuiltVariant(lambda reserved: candidates.model, variant.as_options() | facts)
        size = variant.max_size - self._bytes_beside_weights(model)
        fit = compressor.allocator(candidates, parameter_counts(model), size)
        return BuiltVariant(lambda reserved: fit(size - reserved), variant.as_options() | facts, variant.max_size)

    @cached_property
    def _imported(self) -> Model:
        return self._original.build(as_floats=False)

    @cached_property
    def _importance(self) -> dict[str, Array]:
        with self._progress("Measuring activations", count_parameters(self.model)) as advance:
            return measure_importance(self.model, self._text.encode(sample_text()), advance)

    def _bytes_beside_weights(self, model: Model) -> int:
        """An upper bound on the bundle's other files, without additions."""
        graph, text = model.graphs[TARGET], self._text.tokenizer.to_str() + (self._text.chat_template or "")
        tables = 2 * len(PROBE_PARENTS) * graph.vocabulary + self._is_warmed * most_table_bytes(graph.vocabulary)
        ids = _BYTES_FOR_AN_ID * sum(map(len, model.facts.get(KEPT_EXPERTS, {}).values()))
        return len(text.encode()) + tables + ids + _BYTES_FOR_A_CALL * len(graph.calls) + _OTHER_BYTES
