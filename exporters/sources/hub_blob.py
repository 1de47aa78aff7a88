"""A file on the Hub that is read in ranges until all of it is needed, so that its header costs no download."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

_PARTIAL_CONTENT = 206


class HubBlob:
    def __init__(
        self, name: str, url: str, download: Callable[[], Path], failure: Callable[[Exception], Exception]
    ) -> None:
        """`failure` words an error of the Hub's."""
        self.name, self._url, self._download, self._failure = name, url, download, failure

    @cached_property
    def path(self) -> Path:
        return self._download()

    @cached_property
    def size(self) -> int:
        try:
            size = huggingface_hub.get_hf_file_metadata(self._url).size
        except Exception as error:  # the Hub's errors, and those of the HTTP library beneath it
            raise self._failure(error) from error
        return self.path.stat().st_size if size is None else size

    def read(self, start: int, stop: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        try:
            hf_raise_for_status(response := get_session().get(self._url, headers=headers, timeout=60))
        except Exception as error:
            raise self._failure(error) from error
        return bytes(response.content if response.status_code == _PARTIAL_CONTENT else response.content[start:stop])
