"""A loaded model, and the stream of text that it generates."""

import operator
import secrets
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgekit.errors import InputError, NumericalError
from edgekit.runtimes.decoding.request import Request
from edgekit.runtimes.decoding.result import Result
from edgekit.runtimes.decoding.sampling import Sampling
from edgekit.runtimes.session import Session
from edgekit.runtimes.text.prompts import Prompt


class Model:
    """Made by `edgekit.load`. Threads may share it: their requests take turns, round by round."""

    def __init__(self, session: Session) -> None:
        self._session: Session | None = session
        self._lock = threading.Lock()
        self.backend = session.backend.name
        self.context = session.context

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Runs `stream` to its end, with the same options."""
        stream = self.stream(prompt, **options)
        for _ in stream:
            pass
        assert stream.result
        return stream.result

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        stop: str | Sequence[str] | None = None,
        system: str | None = None,
        raw: bool = False,
        template_args: Mapping[str, Any] | None = None,
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        grammar: str | None = None,
        draft: str = "auto",
        remember: bool = True,
    ) -> "Stream":
        """Yields pieces of the answer to one user message, or to a list of messages.

        With `raw`, the prompt is continued as it is. Without `remember`, the request starts from an empty cache and
        the drafters' exported state, and leaves nothing behind. `json_schema`, `regex` or `grammar` binds the answer.
        """
        session = self._open_session()
        if raw and (system is not None or template_args):
            raise InputError("A raw prompt has no chat template, so it takes no system message or template arguments.")
        if not isinstance(template_args or {}, Mapping):
            raise InputError(f"template_args must be a dictionary, not {template_args!r}.")
        codec = session.codec
        tokens = codec.encode_raw(prompt) if raw else codec.encode_chat(prompt, system, template_args or {})
        if seed is None:
            seed = secrets.randbits(32) if temperature else 0
        penalties = repetition_penalty, presence_penalty, frequency_penalty
        request = Request(
            tokens,
            context=self.context,
            max_tokens=max_tokens,
            sampling=Sampling(temperature, top_k, top_p, min_p, seed, *penalties),
            stop_tokens=session.stop_tokens,
            detokenizer=codec.detokenizer(stop, tokens if raw else []),
            drafters=session.drafters(draft, remember),
            uses_cache=remember,
            constraint=session.constraint(json_schema=json_schema, regex=regex, grammar=grammar),
        )
        return Stream(self, request)

    def logits(self, tokens: Iterable[int]) -> NDArray[np.float32]:
        """What the model predicts after each token, as [tokens, vocabulary]."""
        try:
            ids = [operator.index(token) for token in tokens]
        except TypeError as error:
            raise InputError(f"Logits need a list of token ids: {error}.") from error
        with self._lock:
            logits = self._open_session().logits(ids)
        if not np.isfinite(logits).all():
            raise NumericalError("The model's logits are not finite. Its activations may overflow: try fp32.")
        return logits

    def close(self) -> None:
        """Frees the model's memory and threads."""
        with self._lock:
            if self._session:
                self._session.backend.close()
            self._session = None

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_session(self) -> Session:
        if self._session is None:
            raise InputError("The model has been closed.")
        return self._session


class Stream:
    """An iterator over pieces of text. The model works only while the next piece is being asked for."""

    def __init__(self, model: Model, request: Request) -> None:
        self._model = model
        self._request = request
        self._delivered = 0

    @property
    def result(self) -> Result | None:
        """None until the stream has ended or been cancelled."""
        if self._request.cancelled and not self._request.finish_reason:
            self._advance()
        return self._request.result() if self._request.finish_reason else None

    @property
    def drafter(self) -> str | None:
        """The name of the drafter that supplied the latest piece. None if the model wrote it unaided."""
        return self._request.suppliers[self._delivered - 1] if self._delivered else None

    def cancel(self) -> None:
        """Ends the stream after the current round. Any thread or signal handler may call it."""
        self._request.cancelled = True

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        request = self._request
        while self._delivered == len(request.pieces):
            if request.finish_reason:
                raise StopIteration
            self._advance()
        self._delivered += 1
        return request.pieces[self._delivered - 1]

    def _advance(self) -> None:
        with self._model._lock:
            try:
                if self._request.cancelled:
                    self._request.finish("cancelled")
                elif not self._request.finish_reason:
                    self._model._open_session().engine.step([self._request])
            except BaseException:  # Ctrl-C too: a round that was cut short cannot be resumed
                self._request.finish("cancelled")
                raise
