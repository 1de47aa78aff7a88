"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub. Only data files are ever fetched."""

import errno
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from edgekit.errors import CheckpointError, ResourceError
from edgekit.runtimes.checks import user_path

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?")


class Source:
    def __init__(self, model: str) -> None:
        """A folder, or owner/name, which @ and a branch, a tag or a commit may follow."""
        self.name = model
        self.revision: str | None = None
        self._folder: Path | None = None
        self._hub_files: set[str] = set()
        folder = user_path(model)
        if model and folder.is_dir():
            self._folder, self.name = folder, folder.resolve().name
        elif (parts := _HUB_NAME.fullmatch(model)) and not folder.exists():
            self.name, self.revision = parts.groups()
            self._look_up()
        else:
            raise CheckpointError(f"{model!r} is neither a folder nor a Hugging Face model id such as owner/name.")

    def has(self, name: str) -> bool:
        return (self._folder / name).is_file() if self._folder else name in self._hub_files

    def find(self, name: str) -> Path | None:
        if not self.has(name):
            return None
        return self._folder / name if self._folder else self._download(name)

    def require(self, name: str, remedy: str = "") -> Path:
        if path := self.find(name):
            return path
        raise CheckpointError(f"{self._folder or self.name} has no {name}. {remedy}".strip())

    def _look_up(self) -> None:
        try:
            info = huggingface_hub.model_info(self.name, revision=self.revision, timeout=30)
        except Exception as error:  # the Hub's errors, and those of the HTTP library beneath it
            self._use_earlier_download(error)
            return
        self._hub_files = {file.rfilename for file in info.siblings or ()}
        # By the name that was asked for, which the Hub's cache then knows offline.
        self.find(CONFIG if self.has(CONFIG) else ADAPTER_CONFIG)
        self.revision = info.sha  # so that all files come from one commit

    def _use_earlier_download(self, error: Exception) -> None:
        for name in (CONFIG, ADAPTER_CONFIG):
            if isinstance(
                cached := huggingface_hub.try_to_load_from_cache(self.name, name, revision=self.revision), str
            ):
                self._folder = Path(cached).parent
                self.revision = self._folder.name
                return
        lead = f"{self.name} is not a folder, and Hugging Face does not give it"
        raise CheckpointError(self._refusal(error) or f"{lead}: {_first_line(error)}") from error

    def _download(self, name: str) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name, revision=self.revision))
        except Exception as error:
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise ResourceError(f"The disk is full, so {name} of {self.name} cannot be downloaded.") from error
            cause = self._refusal(error) or f"Cannot download {name} of {self.name}: {_first_line(error)}"
            raise CheckpointError(cause) from error

    def _refusal(self, error: Exception) -> str | None:
        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        if isinstance(error, GatedRepoError):
            return f"{self.name} is gated. Accept its terms on huggingface.co, and {log_in}."
        if isinstance(error, RepositoryNotFoundError):
            return f"{self.name} is not a folder, and Hugging Face has no such model. If it is private, {log_in}."
        if isinstance(error, RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision!r}."
        return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
