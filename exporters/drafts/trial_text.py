"""The text on which an export tries drafters: the user's, or else the model's own."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from edgekit.errors import InputError
from edgekit.exporters.calibration.text import UserText, reservoir_sample
from edgekit.exporters.export_backend import CONTEXT
from edgekit.exporters.synthetic_text import Opening, Sample, Start, encode_start, fit_prompts
from edgekit.runtimes.bundle import Bundle
from edgekit.runtimes.text.prompts import TextCodec

OWN_TEXT, PROMPTS_TEXT = "the model's own text", "the export's prompts"
CALIBRATION_TEXT, CORPUS_TEXT = "the calibration file", "the draft corpus"
"""What a bundle calls each text. A path could be private."""
ANSWER_TOKENS = 96
_MOST_PROMPTS = 400
_PASSAGE = 400  # characters
_OPENING = 32

log = logging.getLogger("edgekit")


class TrialFile(NamedTuple):
    name: str
    text: UserText
    is_required: bool
    """Whether an option was given for the trial alone, and so is an error without one."""


class Trial(NamedTuple):
    text_name: str
    openings: list[Opening]
    context: int


class TrialText(NamedTuple):
    name: str
    prompts: list[Start]
    """Empty for the model's own text."""
    context: int

    @classmethod
    def of(cls, file: TrialFile | None, bundle: Bundle) -> "TrialText":
        if file:
            try:
                prompts, context = fit_prompts(bundle, _some_prompts(file, bundle), CONTEXT, ANSWER_TOKENS)
                return cls(file.name, prompts, context)
            except InputError as error:
                if file.is_required:
                    raise
                log.warning("The drafters cannot be tried on %s. %s", file.name, error)
        return cls(OWN_TEXT, [], min(CONTEXT, bundle.manifest.max_context))

    def trial(self, bundle: Bundle, samples: list[Sample]) -> Trial:
        """It takes each prompt once, since the drafters would know the answer a second time."""
        if not self.prompts:
            return Trial(self.name, [_within(sample, bundle.manifest.stop_tokens) for sample in samples], self.context)
        codec = TextCodec.of(bundle)
        distinct = dict.fromkeys(tuple(encode_start(prompt, codec, bundle)) for prompt in self.prompts)
        return Trial(self.name, [(list(tokens), 1) for tokens in distinct], self.context)


def _some_prompts(file: TrialFile, bundle: Bundle) -> list[Start]:
    """From all over the file, in random order: its chats, or without any, passages to continue."""
    pieces = file.text(TextCodec.of(bundle).has_template)
    if chats := _shuffled_sample(piece for piece in pieces if not isinstance(piece, str)):
        return chats
    texts = (piece for piece in file.text(False) if isinstance(piece, str))
    return _shuffled_sample(text[at : at + _PASSAGE] for text in texts for at in range(0, len(text), _PASSAGE))


def _shuffled_sample(starts: Iterator[Start]) -> list[Start]:
    random = np.random.default_rng(0)
    held = reservoir_sample(starts, _MOST_PROMPTS, random)
    return [held[index] for index in random.permutation(len(held))]


def _within(sample: Sample, stop_tokens: list[int]) -> Opening:
    """Far enough into one of the model's own chats for them to differ, and never past the end of its answer."""
    taken = sample.generated[: min(_OPENING, len(sample.generated) // 2)].tolist()
    prompt = sample.tokens[: -len(sample.generated)].tolist()
    return prompt + taken, 1 if set(taken) & set(stop_tokens) else 2
