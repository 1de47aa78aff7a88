"""Saves a prompt's KV cache to a file, and loads it into a later session.

`alone` gets one pass at a time, so other requests, Ctrl-C and closing wait for no more than that.
"""

import logging
from functools import partial
from pathlib import Path

import numpy as np

from edgekit.errors import InputError
from edgekit.profiles.cache import fingerprint
from edgekit.runtimes.backends.checkpoint_marks import checkpoint_marks
from edgekit.runtimes.backends.picture_tokens import PictureToken
from edgekit.runtimes.bundle.manifest import TOKENIZER
from edgekit.runtimes.decoding.engine_thread import Caller
from edgekit.runtimes.decoding.prefix_cache import Prefix
from edgekit.runtimes.decoding.prefix_files import PREFIX_FILE, Origin, read_prefix, write_prefix
from edgekit.runtimes.decoding.request import Request
from edgekit.runtimes.sampling.params import SamplingParams
from edgekit.runtimes.session import Session
from edgekit.runtimes.vision.pictures import Placed, SavedPicture

log = logging.getLogger("edgekit")


def save(session: Session, path: Path, tokens: list[int], placed: list[Placed], alone: Caller) -> None:
    PREFIX_FILE.check(path)
    write_prefix(path, _compute(session, tokens, placed, alone), _origin(session), [each.picture for each in placed])


def load(session: Session, path: Path, alone: Caller) -> None:
    """Pins a saved prefix. One from other weights or kernels is prefilled again, or it could change the text."""
    (prefix, origin, pictures), own = read_prefix(path), _origin(session)
    if origin.tokenizer != own.tokenizer:
        raise InputError(f"{path} is for a model with another tokenizer.")
    if len(prefix.target.tokens) >= session.context:
        raise InputError(f"{path} has {len(prefix.target.tokens)} tokens, and the context is {session.context}.")
    if origin != own:
        placed = _place_again(session, path, prefix.target.tokens, pictures)
        log.warning("%s comes from other weights or kernels, and is run again. Save it anew to skip that.", path)
        prefix = _compute(session, prefix.target.tokens, placed, alone)
    alone(partial(session.engine.caches.pinned.append, prefix))


def _place_again(session: Session, path: Path, tokens: list[int], saved: list[SavedPicture]) -> list[Placed]:
    if not len(positions := np.flatnonzero([isinstance(token, PictureToken) for token in tokens])):
        return []
    if not session.bundle.manifest.vision:
        raise InputError(f"{path} has pictures, and this model takes none.")
    pictures = [*filter(None, map(session.pictures.restore, saved))]
    if sum(picture.layout.rows for picture in pictures) != len(positions):
        raise InputError(f"{path} has pictures that were sized for another model or image_tokens. Save it anew.")
    return session.pictures.place_at(positions, tokens, pictures)


def _compute(session: Session, tokens: list[int], placed: list[Placed], alone: Caller) -> Prefix:
    if 0 < (budget := session.bundle.kv_budget) < len(tokens):  # each prompt would drop other rows of it
        raise InputError(f"A prefix must fit in the kv_budget of {budget}, and this one has {len(tokens)} tokens.")
    drafters = session.drafters("auto", remember=True)
    request = Request(
        tokens,
        context=session.context,
        max_tokens=1,
        sampling=SamplingParams(),
        stop_tokens=(),
        drafters=drafters,
        uses_cache=False,  # a reused KV cache holds the end of another text, which the file would leak
        pictures=session.feed(placed, len(tokens)),
    )
    sequence = alone(partial(session.engine.admit, request))
    request.marks = checkpoint_marks(sequence, tokens, session.stop_tokens)
    while not request.finish_reason:
        alone(partial(session.engine.step, [request]))
    for drafter in drafters:
        alone(partial(drafter.prepare_to_save, sequence))
    return alone(partial(session.engine.caches.copy, sequence))


def _origin(session: Session) -> Origin:
    backend, bundle = session.backend, session.bundle
    computed_by = fingerprint(bundle.identity, backend.name, backend.kernels, backend.build, backend.device_name)
    return Origin(bundle.manifest.files[TOKENIZER].sha256, computed_by)
