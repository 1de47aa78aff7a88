"""Copies a bundle with drafters, a corpus or trimmed vocabularies added. The target's weights stay as they are."""

import logging
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import safetensors.numpy

from edgekit.errors import InputError
from edgekit.exporters.drafts import shortlist, swift, vocab_trim
from edgekit.exporters.drafts.additions import Additions, WantedDrafts
from edgekit.exporters.drafts.ambiguity import best_reading
from edgekit.exporters.drafts.draft import Draft
from edgekit.exporters.drafts.held_out import HELD_OUT, with_held_out
from edgekit.exporters.drafts.measurement import generate_samples, judged, measure_drafters
from edgekit.exporters.drafts.readers import DraftSource
from edgekit.exporters.drafts.suffix_corpus import CorpusIndex
from edgekit.exporters.drafts.target import Target
from edgekit.exporters.drafts.trial_text import CORPUS_TEXT, Trial, TrialText
from edgekit.exporters.export_backend import with_graphs
from edgekit.exporters.model import Model
from edgekit.exporters.progress import Progress
from edgekit.exporters.quantization.precision import Precision, apply_precision
from edgekit.exporters.sources.tokenizer import plain_tokens
from edgekit.exporters.synthetic_text import Sample
from edgekit.exporters.writers.bundle import record_new_files, write_model
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.bundle import manifest as files
from edgekit.runtimes.bundle.drafts import DraftSpec
from edgekit.runtimes.bundle.vision import POSITION_TABLE
from edgekit.runtimes.ir.elements import Array
from edgekit.runtimes.ir.graph import TARGET, only_used

_KEPT_FILES = (*files.TEXT_FILES, *files.WARM_TABLES, files.REFERENCE, files.CORPUS, POSITION_TABLE)
_COUNTED_AT_ONCE = 256

log = logging.getLogger("edgekit")


class Extension:
    def __init__(self, base: Bundle, additions: Additions, wanted: WantedDrafts) -> None:
        self._base, self._additions, self._skipping = base, additions, wanted.skipping
        self._sources = wanted.published
        self._tokenizer = base.tokenizer
        self._special = vocab_trim.special_tokens(self._tokenizer, base.manifest.stop_tokens)
        self._kept = list(base.drafts) if additions.keeps_own_drafts else []
        bare = base if self._kept else with_graphs(base, {TARGET: replace(base.target, outputs=())})
        self._target = Target(Model.of(bare))
        self._drafts = [Draft.of(base, name) for name in self._kept] + wanted.read(self._target, self._tokenizer)
        if additions.draft_vocab and not self._drafts and not wanted.skipping:
            raise InputError("draft_vocab trims a drafter's head, and there is none. Add one with --draft.")
        if additions.domain and "target_vocab" in base.manifest.options:
            raise InputError(f"The head of {base.folder} is already trimmed. Start from an untrimmed bundle.")

    def write(self, folder: Path, seconds: float, progress: Progress) -> None:
        """Writes the new bundle. `seconds` bounds each measurement that runs the model."""
        base, additions = self._base, self._additions
        self._copy_kept_files(folder)
        tried = [*self._kept * bool(additions.draft_vocab or additions.requires_trial), *self._sources, *self._skipping]
        is_measured = bool(seconds and tried)
        text = TrialText.of(additions.trial_file if is_measured else None, base)
        is_counted = additions.draft_vocab or any(map(vocab_trim.default_size, self._drafts))
        needs_samples = is_measured and (is_counted or self._skipping or not text.prompts)
        needs_samples = needs_samples or bool(seconds and additions.domain)
        samples = generate_samples(base, text, folder, seconds, progress) if needs_samples else []
        trial = text.trial(base, samples if is_measured else [])
        # The corpus is counted by itself, since an answer could repeat what only one of its records holds.
        counts = self._count_and_index([] if text.name == CORPUS_TEXT else samples, folder)
        domain = additions.domain and shortlist.choose_shortlist(
            self._tokenizer, additions.domain(), additions.vocab_size, self._special, counts
        )
        for name, share in self._skipping.items():
            with progress("Choosing layers to skip", seconds) as advance:
                self._drafts.append(swift.search(name, share, base, self._target, samples, seconds, advance))
        measure = partial(self._try_alone, trial=trial, scratch=folder, seconds=seconds / 2, progress=progress)
        for place, draft in enumerate(self._drafts):
            if isinstance(source := self._sources.get(draft.spec.name), DraftSource):
                best = best_reading(draft, source, self._target, measure) if trial.openings else draft
                self._drafts[place] = with_held_out(best, source.config)
        if additions.draft_vocab and not (text.prompts or additions.corpus):
            for name in (draft.spec.name for draft in self._drafts if HELD_OUT in draft.spec.facts):
                log.warning("If %s was trained on your prompts, give --prompts, or it may lose their tokens.", name)
        self._drafts = [self._trimmed(draft, counts) for draft in self._drafts]

        manifest = self._write_model(self._drafts, domain, folder, progress)
        bundle = Bundle(folder)
        if trial.openings:
            specs = measure_drafters(bundle, tried, trial, seconds / 2, progress)
            specs |= {name: judged(specs[name], trial) for name in tried}
            manifest = replace(manifest, drafts=[spec.stored() for spec in specs.values()])
        record_new_files(manifest, folder)

    def _trimmed(self, draft: Draft, counts: vocab_trim.TokenCounts) -> Draft:
        size = self._additions.draft_vocab
        if draft.spec.name not in self._kept and (not size or (size == "auto" and counts.coverage(1) is None)):
            size = vocab_trim.default_size(draft) or size
        return vocab_trim.trim_to(size, draft, counts, self._target) if size else draft

    def _try_alone(self, draft: Draft, trial: Trial, scratch: Path, seconds: float, progress: Progress) -> DraftSpec:
        """Measures one drafter, in a temporary bundle."""
        with TemporaryDirectory(dir=scratch) as temporary:
            folder, name = Path(temporary), draft.spec.name
            self._copy_kept_files(folder)
            self._write_model([draft], None, folder, progress)
            return measure_drafters(Bundle(folder), [name], trial, seconds, progress)[name]

    def _copy_kept_files(self, folder: Path) -> None:
        for name in set(_KEPT_FILES) & set(self._base.manifest.files):
            shutil.copyfile(self._base.folder / name, folder / name)

    def _count_and_index(self, samples: list[Sample], folder: Path) -> vocab_trim.TokenCounts:
        characters = vocab_trim.common_characters(self._tokenizer)
        counts = vocab_trim.TokenCounts(self._target.vocabulary, self._special, characters)
        for sample in samples:
            counts.add_sample(sample)
        if self._additions.corpus:
            index = CorpusIndex(self._additions.keeps_whole_corpus)
            for record, text in self._additions.corpus():
                recurring = index.add(plain_tokens(self._tokenizer, text, self._target.vocabulary), record)
                for start in range(0, len(recurring), _COUNTED_AT_ONCE):
                    counts.add_text(np.array(recurring[start : start + _COUNTED_AT_ONCE]))
            if not len((arrays := index.arrays())["suffixes"]):
                log.warning("Nothing recurs in separate records of the corpus. --draft-corpus-all would keep it all.")
            (folder / files.CORPUS).write_bytes(safetensors.numpy.save(arrays))
        return counts

    def _joined(self, drafts: list[Draft], domain: Array | None) -> Model:
        """The target and its drafters as one model. Drafters, LM heads included, take its layers' precision."""
        model, graph, options = self._target.model, self._target.graph, self._base.manifest.options
        precision, weights = Precision.recorded(options).for_drafts(), Model.of(self._base).weights | model.weights
        graphs = self._base.vision_graphs
        for draft in drafts:
            quantized = apply_precision(replace(model, graphs=draft.graphs, weights=draft.weights), precision, {})
            graphs |= quantized.graphs
            weights |= quantized.weights
        if domain is not None:
            graph, listed = shortlist.with_shortlist(graph, domain)
            weights |= listed
        graphs[TARGET] = graph
        return replace(model, graphs=graphs, weights=only_used(weights, graphs))

    def _write_model(
        self, drafts: list[Draft], domain: Array | None, folder: Path, progress: Progress
    ) -> files.Manifest:
        vocabularies = {draft.spec.name: draft.vocabulary for draft in drafts}
        maps = {name: ids.astype(np.int32) for name, ids in vocabularies.items() if ids is not None}
        write_model(self._joined(drafts, domain), folder, progress, [draft.spec for draft in drafts], maps)
        if maps:
            (folder / files.DRAFT_VOCABULARIES).write_bytes(safetensors.numpy.save(maps))
        options = self._base.manifest.options | ({} if domain is None else {"target_vocab": len(domain)})
        specs = [draft.spec.stored() for draft in drafts]
        return record_new_files(replace(self._base.manifest, options=options, files={}, drafts=specs), folder)
