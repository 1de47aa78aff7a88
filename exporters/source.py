"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub. Only data files are ever fetched."""

import errno
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError

from edgekit.errors import CheckpointError, ResourceError
from edgekit.runtimes.checks import user_path

CONFIG = "config.json"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Source:
    def __init__(self, model: str, revision: str | None = None) -> None:
        self.name, self.revision = model, revision
        self._folder: Path | None = None
        self._hub_files: set[str] = set()
        folder = user_path(model)
        if model and folder.is_dir():
            self._folder, self.name = folder, folder.resolve().name
        elif _HUB_ID.fullmatch(model) and not folder.exists():
            self._look_up()
        else:
            raise CheckpointError(f"{model!r} is neither a folder nor a Hugging Face model id such as owner/name.")

    def find(self, name: str) -> Path | None:
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        return self._download(name) if name in self._hub_files else None

    def require(self, name: str, remedy: str = "") -> Path:
        if path := self.find(name):
            return path
        raise CheckpointError(f"{self._folder or self.name} has no {name}. {remedy}".strip())

    def _look_up(self) -> None:
        try:
            info = huggingface_hub.model_info(self.name, revision=self.revision, timeout=30)
        except Exception as error:  # the Hub's errors, and those of the HTTP library beneath it
            cached = huggingface_hub.try_to_load_from_cache(self.name, CONFIG, revision=self.revision)
            if not isinstance(cached, str):
                raise CheckpointError(
                    f"{self.name} is not a folder, and Hugging Face does not give it: {_first_line(error)}"
                ) from error
            self._folder = Path(cached).parent  # offline, an earlier download serves
            self.revision = self._folder.name
        else:
            self.revision = info.sha  # so that all files come from one commit
            self._hub_files = {file.rfilename for file in info.siblings or ()}

    def _download(self, name: str) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.revision))
        except GatedRepoError as error:
            raise CheckpointError(
                f"{self.name} is gated. Accept its terms on huggingface.co, and log in with `hf auth login`."
            ) from error
        except Exception as error:
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise ResourceError(f"The disk is full, so {name} of {self.name} cannot be downloaded.") from error
            raise CheckpointError(f"Cannot download {name} of {self.name}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
