"""A loaded model."""

import operator
import os
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from edgekit.errors import InputError, NumericalError
from edgekit.runtimes import saved_prefixes
from edgekit.runtimes.decoding.request import Request
from edgekit.runtimes.decoding.result import Result
from edgekit.runtimes.decoding.scheduler import Scheduler, Ticket
from edgekit.runtimes.option_checks import user_path
from edgekit.runtimes.options import GenerationOptions, PromptOptions
from edgekit.runtimes.request_builder import encode_prompt, make_request
from edgekit.runtimes.session import Session
from edgekit.runtimes.text.messages import Prompt
from edgekit.streams import AsyncStream, Stream


class Model:
    """A loaded bundle, from `edgekit.load`. Threads and tasks may share it, and their requests are batched."""

    def __init__(self, session: Session) -> None:
        self._session: Session | None = session
        self._scheduler = Scheduler(session.step, session.max_batch, session.backend.shares_passes)
        self.backend = session.backend.name
        self.context = session.context

    def generate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Result:
        """Answers one user message, or a list of messages. docs/python.md lists the options."""
        return self._finish([self._request(prompt, options)])[0]

    def generate_batch(self, prompts: Sequence[Prompt], **options: Unpack[GenerationOptions]) -> list[Result]:
        """Answers several prompts together. Each result is what `generate` gives with the same options."""
        if isinstance(prompts, str) or not isinstance(prompts, Sequence):
            raise InputError(f"generate_batch takes a list of prompts, not {type(prompts).__name__}.")
        return self._finish([self._request(prompt, options) for prompt in prompts])

    def stream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Stream:
        """Yields the text of `generate` piece by piece."""
        return Stream(self._scheduler, self._request(prompt, options))

    async def agenerate(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> Result:
        stream = self.astream(prompt, **options)
        async for _ in stream:
            pass
        assert stream.result
        return stream.result

    def astream(self, prompt: Prompt, **options: Unpack[GenerationOptions]) -> AsyncStream:
        return AsyncStream(self._scheduler, partial(self._request, prompt, options))

    def count_tokens(self, prompt: Prompt, **options: Unpack[PromptOptions]) -> int:
        """The prompt's length in tokens, chat template included."""
        return len(encode_prompt(self._open_session(), prompt, **options))

    def save_prefix(self, path: str | os.PathLike[str], prompt: Prompt, **options: Unpack[PromptOptions]) -> None:
        """Prefills a prompt and saves its KV cache, for later prompts that start with the same tokens."""
        tokens = encode_prompt(self._open_session(), prompt, **options)
        self._scheduler.alone(lambda: saved_prefixes.save(self._open_session(), user_path(path), tokens))

    def load_prefix(self, path: str | os.PathLike[str]) -> None:
        """Loads a saved prefix, which stays cached until the model is closed."""
        self._scheduler.alone(lambda: saved_prefixes.load(self._open_session(), user_path(path)))

    def logits(self, tokens: Iterable[int]) -> NDArray[np.float32]:
        """The next-token logits at each position, as [tokens, vocabulary]."""
        try:
            ids = [operator.index(token) for token in tokens]
        except TypeError as error:
            raise InputError(f"Logits need a list of token ids: {error}.") from error
        logits = self._scheduler.alone(lambda: self._open_session().logits(ids))
        if not np.isfinite(logits).all():
            raise NumericalError("The model's logits are not finite. Its activations may overflow: try fp32.")
        return logits

    def close(self) -> None:
        """Frees the model's memory and threads."""
        self._scheduler.alone(self._free)

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _free(self) -> None:
        self._scheduler.close()
        if self._session:
            self._session.backend.close()
        self._session = None

    def _request(self, prompt: Prompt, options: GenerationOptions) -> Request:
        return make_request(self._open_session(), prompt, **options)

    def _finish(self, requests: list[Request]) -> list[Result]:
        tickets = [Ticket(request, is_eager=True) for request in requests]
        try:
            self._scheduler.wait(tickets, lambda: all(request.finish_reason for request in requests))
        finally:  # after Ctrl-C, no other thread should keep decoding them
            for request in requests:
                request.cancelled = True
        for request in requests:
            if request.error:
                raise request.error
        return [request.result() for request in requests]

    def _open_session(self) -> Session:
        if self._session is None:
            raise InputError("The model has been closed.")
        return self._session
