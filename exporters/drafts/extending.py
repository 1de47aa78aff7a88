"""bundle + additions -> bundle. The target's weights are copied as they are."""

import logging
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer

from edgekit.errors import InputError
from edgekit.exporters.bundle_writer import record_new_files, write_model, write_reference
from edgekit.exporters.drafts import swift, vocabulary
from edgekit.exporters.drafts.additions import Additions, WantedDrafts
from edgekit.exporters.drafts.corpus import CorpusIndex
from edgekit.exporters.drafts.draft import Draft
from edgekit.exporters.drafts.own_text import Sample, Writer
from edgekit.exporters.drafts.survey import survey
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.model import Model
from edgekit.exporters.precision import Precision, apply_precision
from edgekit.exporters.progress import Progress
from edgekit.profiles.host import default_threads
from edgekit.runtimes.backends import open_backend
from edgekit.runtimes.backends.contract import Backend, BackendOptions
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle import manifest as files
from edgekit.runtimes.bundle.graph import TARGET, Graph
from edgekit.runtimes.bundle.weights import Array

_CONTEXT = 192
_TEXTS_AT_ONCE = 16
_MOST_SAMPLES = 400
_KEPT_FILES = (files.TOKENIZER, files.CHAT_TEMPLATE, files.RECYCLING_TABLE, files.REFERENCE, files.CORPUS)

log = logging.getLogger("edgekit")


class Extension:
    """`seconds` bounds each thing that is measured by running the model."""

    def __init__(
        self, base: Bundle, additions: Additions, wanted: WantedDrafts, seconds: float, progress: Progress
    ) -> None:
        self._base, self._additions, self._wanted, self._seconds, self._progress = (
            base,
            additions,
            wanted,
            seconds,
            progress,
        )
        self._tokenizer = Tokenizer.from_str(base.read_text(files.TOKENIZER) or "")
        self._special = vocabulary.special_tokens(self._tokenizer, base.manifest.stop_tokens)
        self._model = Model.of(base)
        self._target = Target(self._model)
        self._drafts = [self._existing(name) for name in base.drafts] + wanted.read(self._target, self._tokenizer)
        if additions.draft_vocab and not self._drafts and not wanted.skipping:
            raise InputError("draft_vocab trims a drafter's head, and there is none. Add one with --draft.")

    def write(self, folder: Path) -> None:
        base, additions = self._base, self._additions
        for name in set(_KEPT_FILES) & set(base.manifest.files):
            shutil.copyfile(base.folder / name, folder / name)
        domain = self._domain_tokens()
        counts = vocabulary.TokenCounts(self._target.vocabulary, self._special)
        if additions.corpus:
            self._index_corpus(counts, folder)
        samples = self._own_text() if additions.drafts or additions.draft_vocab else []
        for sample in () if additions.corpus else samples:
            counts.add_sample(sample)
        for name, share in self._wanted.skipping.items():
            with self._progress("Choosing layers to skip", self._seconds) as advance:
                self._drafts.append(swift.search(name, share, base, self._target, samples, self._seconds, advance))
        if additions.draft_vocab:
            self._drafts = [self._trimmed(draft, counts) for draft in self._drafts]

        write_model(self._joined(domain), folder, self._progress)
        maps = {
            draft.spec.name: draft.vocabulary.astype(np.int32) for draft in self._drafts if draft.vocabulary is not None
        }
        if maps:
            (folder / files.DRAFT_VOCABULARIES).write_bytes(safetensors.numpy.save(maps))
        options = base.manifest.options | ({} if domain is None else {"target_vocab": len(domain)})
        manifest = replace(
            base.manifest, options=options, files={}, drafts=[asdict(draft.spec) for draft in self._drafts]
        )
        manifest = record_new_files(manifest, folder)
        bundle = Bundle(folder)
        if domain is not None:
            write_reference(bundle, base.read_arrays(files.REFERENCE)["tokens"].tolist(), self._progress)
            del manifest.files[files.REFERENCE]
        if samples:
            manifest = replace(manifest, drafts=self._surveyed(bundle, samples))
        record_new_files(manifest, folder)

    def _existing(self, name: str) -> Draft:
        spec = self._base.drafts[name]
        ids = np.array(self._base.draft_vocabulary(spec))
        return Draft(spec, {graph: self._base.graphs[graph] for graph in spec.graphs}, {}, ids if ids.size else None)

    def _open(self, bundle: Bundle) -> closing[Backend]:
        return closing(
            open_backend("auto", bundle, BackendOptions(min(_CONTEXT, bundle.manifest.max_context), default_threads()))
        )

    def _encoded(self, pieces: Iterator[str]) -> Iterator[list[int]]:
        for piece in pieces:
            yield [
                token
                for token in self._tokenizer.encode(piece, add_special_tokens=False).ids
                if token < self._target.vocabulary
            ]

    def _index_corpus(self, counts: vocabulary.TokenCounts, folder: Path) -> None:
        assert self._additions.corpus
        index = CorpusIndex()
        for tokens in self._encoded(self._additions.corpus()):
            index.add(tokens)
            counts.add_text(np.array(tokens, int))
        (folder / files.CORPUS).write_bytes(safetensors.numpy.save(index.arrays()))

    def _domain_tokens(self) -> Array | None:
        """Single characters and bytes stay, so that any word can still be spelt."""
        if not self._additions.domain:
            return None
        if "target_vocab" in self._base.manifest.options:
            raise InputError(f"The head of {self._base.folder} is already trimmed. Start from an untrimmed bundle.")
        kept = {
            token for text, token in self._tokenizer.get_vocab().items() if len(text) == 1 or text.startswith("<0x")
        }
        for tokens in self._encoded(self._additions.domain()):
            kept.update(tokens)
        ids = np.array(sorted(token for token in kept.union(self._special) if token < self._target.vocabulary))
        log.warning(
            "The model can now write only %d of its %d tokens. This changes its text.",
            len(ids),
            self._target.vocabulary,
        )
        return ids

    def _own_text(self) -> list[Sample]:
        if not self._seconds:
            return []
        samples: list[Sample] = []
        with self._open(self._base) as backend, self._progress("Letting the model write", self._seconds) as advance:
            writer, end = Writer(self._base, backend, [], 0, _TEXTS_AT_ONCE), time.monotonic() + self._seconds
            while (start := time.monotonic()) < end and len(samples) < _MOST_SAMPLES:
                samples += [replace(sample, features=sample.features[:, :0].copy()) for sample in writer.step()]
                advance(time.monotonic() - start)
            return samples + writer.unfinished()

    def _trimmed(self, draft: Draft, counts: vocabulary.TokenCounts) -> Draft:
        name, size, weights = draft.spec.name, self._additions.draft_vocab, self._model.weights | draft.weights
        if not vocabulary.can_trim(draft):
            return draft
        if not isinstance(size, int | np.integer):
            matrices = [call.inputs[1] for call in self._target.graph.calls if call.function == "Linear"]
            size = vocabulary.best_size(
                draft, counts, weights, sum(math.prod(weights[each].shape) for each in matrices)
            )
        whole = draft.graphs[draft.spec.levels[0]].vocabulary
        among = np.arange(min(whole, self._target.vocabulary)) if draft.vocabulary is None else draft.vocabulary
        ids, coverage = counts.commonest(size, among), counts.coverage(size, among)
        covered = (
            "There was too little text to measure coverage"
            if coverage is None
            else f"They cover {coverage:.1%} of held-out text"
        )
        log.info("%s keeps %d of its %d tokens. %s.", name, len(ids), whole, covered)
        trimmed = vocabulary.trim_draft(draft, ids, weights) if len(ids) < whole else draft
        return trimmed.noting(coverage=coverage and round(coverage, 4))

    def _joined(self, domain: Array | None) -> Model:
        """Drafters take the precision of the target's layers, in their heads too."""
        options, graph, weights = self._base.manifest.options, self._target.graph, dict(self._model.weights)
        quantized = options["quant"] in ("int4", "int8")
        precision = Precision(options["quant"], options["group_size"] if quantized else None, options["quant"])
        graphs: dict[str, Graph] = {}
        for draft in self._drafts:
            narrowed = apply_precision(replace(self._model, graphs=draft.graphs, weights=draft.weights), precision, {})
            graphs |= narrowed.graphs
            weights |= narrowed.weights
        if domain is not None:
            graph, head = vocabulary.trim_target(graph, self._base.weights[self._target.head], domain)
            weights |= head
        graphs[TARGET] = graph
        used = {name for graph in graphs.values() for call in graph.calls for name in call.inputs}
        return replace(self._model, graphs=graphs, weights={name: weights[name] for name in weights if name in used})

    def _surveyed(self, bundle: Bundle, samples: list[Sample]) -> list[dict[str, object]]:
        specs = []
        with self._open(bundle) as backend:
            for name, spec in bundle.drafts.items():
                if name not in self._base.drafts or self._additions.draft_vocab:
                    with self._progress(f"Trying {name}", self._seconds / 2) as advance:
                        spec = survey(spec, bundle, backend, samples, self._seconds / 2, advance)
                    if acceptance := spec.facts.get("acceptance"):
                        log.info(
                            "%s guesses right, by depth: %s.", name, ", ".join(f"{share:.0%}" for share in acceptance)
                        )
                specs.append(asdict(spec))
        return specs
