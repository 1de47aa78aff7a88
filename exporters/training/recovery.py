"""Recovery: distils the original model into a pruned or quantized bundle, whose size stays the same."""

import logging
import math
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from edgekit.errors import InputError, ResourceError
from edgekit.exporters.calibration.stages import Network
from edgekit.exporters.calibration.store import Store, store_beside
from edgekit.exporters.calibration.text import first_tokens
from edgekit.exporters.compression.compressor import Compressor, identify
from edgekit.exporters.compression.sublayer import SublayerRecipe
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.export_backend import with_graphs
from edgekit.exporters.model import LazyWeight, Model
from edgekit.exporters.pipeline import replace_weights
from edgekit.exporters.progress import Progress, no_progress
from edgekit.exporters.quantization.precision import in_format
from edgekit.exporters.source_model import Original
from edgekit.exporters.synthetic_text import Sample
from edgekit.exporters.training.adapters import Adapter, LoraAdapter, RecoveryStudent, ScaleAdapter
from edgekit.exporters.training.data_generation import generate_data, threads_for
from edgekit.exporters.training.recipe import Recipe
from edgekit.exporters.training.samples import SampleFolder, text_origin
from edgekit.exporters.training.trainer import Schedule, Trainer, held_out_of, score
from edgekit.exporters.training.work_folder import SAMPLES, STATE
from edgekit.exporters.variant import CALIBRATION_TOKENS
from edgekit.exporters.writers.staged_folder import check_destination
from edgekit.profiles.cache import fingerprint
from edgekit.profiles.host import total_memory
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle.manifest import SPARSE
from edgekit.runtimes.ir.elements import INT8
from edgekit.runtimes.ir.formats import WeightFormat
from edgekit.runtimes.ir.graph import TARGET
from edgekit.runtimes.ir.weights import QuantizedMatrix
from edgekit.runtimes.option_checks import format_size

_SCHEDULE = Schedule(rate=2e-3, samples_in_step=1, warm_up_steps=8)

log = logging.getLogger("edgekit")


def recover(bundle: Bundle, folder: Path, recipe: Recipe, progress: Progress) -> None:
    accelerator = Accelerator(mixed_precision="bf16" if torch.cuda.is_available() else "no")
    check_destination(folder)
    run = _Recovery(accelerator, bundle, recipe, progress if accelerator.is_main_process else no_progress)
    with store_beside(folder) if accelerator.is_main_process else nullcontext():
        accelerator.wait_for_everyone()
        run.run(Store.beside(folder), folder)
    accelerator.end_training()


class _Recovery:
    def __init__(self, accelerator: Any, bundle: Bundle, recipe: Recipe, progress: Progress) -> None:
        self._accelerator, self._bundle, self._recipe, self._progress = accelerator, bundle, recipe, progress
        self._options = options = bundle.manifest.options
        if "target_vocab" in options:
            raise InputError(f"The head of {bundle.folder} is trimmed. Recover the untrimmed bundle, and then trim it.")
        bare = with_graphs(bundle, {TARGET: replace(bundle.target, outputs=())})
        self._network = Network(Model.of(bare), accelerator.device)
        sublayers = self._network.model.sublayers
        self._matrices = {name: bundle.weights[name] for block in sublayers for name in block.matrices}
        self._is_sparse = SPARSE in options.get("prune", ())
        # An imported checkpoint is never requantized, so only its scales are trained.
        self._uses_lora = "prune" in options and "imported" not in options
        if not self._uses_lora and not any(isinstance(matrix, QuantizedMatrix) for matrix in self._matrices.values()):
            raise InputError(f"{bundle.folder} is neither pruned nor quantized, so there is nothing to recover.")
        self._check_memory()
        self._original = Original.of([bundle], recipe.source, recipe.adapter)
        if self._original.quant_method and "prune" not in options:
            raise InputError(f"{self._original.source.name} is itself quantized. Name the float model with --source.")

    def run(self, store: Store, folder: Path) -> None:
        accelerator, recipe = self._accelerator, self._recipe
        torch.set_num_threads(threads_for(accelerator, recipe))
        store = store.within(fingerprint(identify(self._original.build()), self._original.text.identity))
        with accelerator.main_process_first():
            teacher = self._original.int8_bundle(store.folder / "teacher", self._progress)
        recorded = Target(Model.of(teacher))
        recorded.tap_layer(recorded.layers)
        origin = text_origin(teacher, recipe.prompts)
        samples = SampleFolder(recipe.samples or store.folder / SAMPLES / fingerprint(origin), origin, recorded.graph)
        state = store.folder / f"{fingerprint(self._bundle.identity, origin, recipe.as_facts())}.{STATE}"
        generate_data(accelerator, recipe, teacher, samples, state.exists(), self._progress)

        teacher_net, paths = Network(Model.of(teacher), accelerator.device), samples.paths()
        held_out = [samples.read(path) for path in held_out_of(paths)]
        before = self._divergence({}, teacher_net, held_out)
        torch.manual_seed(0)
        student = RecoveryStudent(self._network, self._adapters(), teacher_net)
        trainer = Trainer(accelerator, student, _SCHEDULE, state)
        with self._progress("Training", recipe.minutes * 60) as advance:
            trainer.run(paths, samples.read, recipe.minutes * 60, advance)
        accelerator.wait_for_everyone()
        if not accelerator.is_main_process:
            return
        weights = student.merged()
        if self._uses_lora:
            texts = (samples.read(path).tokens.tolist() for path in paths[len(held_out) :])
            weights = self._requantized(weights, texts, store)
        if (after := self._divergence(weights, teacher_net, held_out)) < before:
            facts = {"steps": trainer.steps, "seconds": round(trainer.seconds), "held_out_kl": [before, after]}
            replace_weights(self._bundle, weights, {"recovery": facts}, folder, self._progress)
            log.info("Saved %s. Recovery took the held-out KL divergence from %.3f to %.3f.", folder, before, after)
        else:
            replace_weights(self._bundle, {}, {}, folder, self._progress)
            change = f"the held-out KL divergence went from {before:.3f} to {after:.3f}"
            log.warning("Recovery gained nothing: %s. The weights stay as they were. Try more --minutes.", change)

    def _check_memory(self) -> None:
        """Refuses what cannot fit. A mixture that decodes like a small model still trains as a large one."""
        device = self._accelerator.device
        needed = 4 * sum(math.prod(matrix.shape) for matrix in self._matrices.values())
        total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else total_memory()
        if total and needed > total:
            experts = ", with every expert," * bool(self._bundle.target.expert_matrices)
            place = "GPU" if device.type == "cuda" else "machine"
            raise ResourceError(
                f"Recovery holds all the layers of {self._bundle.folder}{experts} in fp32. That takes "
                f"{format_size(needed)}, and this {place} has {format_size(total)}."
            )

    def _divergence(self, weights: dict[str, LazyWeight], teacher_net: Network, samples: list[Sample]) -> float:
        """The KL divergence from the teacher with these weights, as the bundle would store them."""
        model = replace(self._network.model, weights=self._network.model.weights | weights)
        return score(RecoveryStudent(Network(model, self._network.device), {}, teacher_net), samples)[0]

    def _adapters(self) -> dict[str, Adapter]:
        device, by_row = self._accelerator.device, bool(self._options.get("for_tensorrt"))
        experts = dict.fromkeys(self._matrices, 1)
        experts |= {name: each.total for name, each in self._bundle.target.expert_matrices.items()}
        if self._uses_lora:
            return {
                name: LoraAdapter(matrix, experts[name], device, self._is_sparse)
                for name, matrix in self._matrices.items()
            }
        return {
            name: ScaleAdapter(matrix, experts[name], device, by_row and matrix.element is INT8)
            for name, matrix in self._matrices.items()
            if isinstance(matrix, QuantizedMatrix)
        }

    def _requantized(
        self, merged: dict[str, LazyWeight], texts: Iterable[list[int]], store: Store
    ) -> dict[str, LazyWeight]:
        """Quantizes merged weights to the formats that they had. Below 8 bits, they are calibrated again."""
        formats = {name: WeightFormat.of(matrix) for name, matrix in self._matrices.items()}
        positive = bool(self._options.get("for_tensorrt"))
        if all(format.bits >= INT8.bits for format in formats.values()):
            return {name: in_format(name, merged[name], format, None, positive) for name, format in formats.items()}
        model = replace(self._network.model, weights=self._network.model.weights | merged)
        wanted = self._options.get("calibration", {}).get("tokens", CALIBRATION_TOKENS)
        passages = first_tokens(texts, wanted)
        compressor = Compressor(model, passages, store.within(identify(model)), self._progress)
        recipe = SublayerRecipe({}, positive, keeps_zeros=self._is_sparse)
        choices = {name: [format] for name, format in formats.items()}
        return compressor.compress(model, choices, recipe, {}).model.weights
