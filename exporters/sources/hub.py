"""Finds a checkpoint's files, in a folder or on the Hugging Face Hub. Only data files are ever fetched."""

import contextlib
import errno
import json
import re
from functools import cached_property, partial
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from edgekit.errors import CheckpointError, ResourceError
from edgekit.exporters.sources.config import ADAPTER_CONFIG, CONFIG
from edgekit.exporters.sources.gguf.files import SUFFIX, local_parts, tagged_parts
from edgekit.exporters.sources.gguf.header import Blob, LocalBlob
from edgekit.exporters.sources.gguf.model_file import ModelFile
from edgekit.exporters.sources.hub_blob import HubBlob
from edgekit.profiles.cache import fingerprint, save_record
from edgekit.runtimes.option_checks import user_path

_HUB_NAME = re.compile(r"((\w[\w.-]*/\w[\w.-]*)(?::([^\s@]+))?)(?:@(\S+))?")


class Source:
    def __init__(self, model: str) -> None:
        """`model` is a folder, a GGUF file, or a hub id as owner/name[:tag][@revision]."""
        self.name = self._repository = model
        self.revision: str | None = None
        self._folder: Path | None = None
        self._hub_files: set[str] | None = None
        self._asked_revision: str | None = None
        self._is_noted = False
        self._tag: str | None = None
        self._gguf_parts: list[str] = []
        self._offline_because: str | None = None
        """Why the Hub was not reached. If set, the folder is an earlier download, which may lack some files."""
        folder = user_path(model)
        if model and folder.is_dir():
            self._folder, self.name = folder, folder.resolve().name
            self._gguf_parts = [path.name for path in local_parts(folder)]
        elif folder.is_file():
            self._folder, self.name = folder.parent, folder.name
            self._gguf_parts = [path.name for path in local_parts(folder)]
        elif model.endswith(SUFFIX) and ":" not in model:
            raise CheckpointError(f"There is no file {model}. For one on Hugging Face, write owner/name:TAG.")
        elif (parts := _HUB_NAME.fullmatch(model)) and not folder.exists():
            self.name, self._repository, self._tag, self.revision = parts.groups()
            self._look_up()
        else:
            raise CheckpointError(
                f"{model!r} is neither a folder nor a GGUF file, nor a Hugging Face model id such as owner/name."
            )

    @property
    def label(self) -> str:
        """The name, with its commit if it is from the Hub."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def place(self) -> Path | str:
        """Where the files are, to tell whether two sources are one."""
        return (
            self.label if self.revision or not self._folder else self._folder.resolve().joinpath(*self._gguf_parts[:1])
        )

    @cached_property
    def gguf(self) -> ModelFile | None:
        """The GGUF model that it is. Only the headers are read, until its tensors are."""
        return ModelFile([*map(self._blob, self._gguf_parts)]) if self._gguf_parts else None

    def has(self, name: str) -> bool:
        if self._gguf_parts and name not in self._gguf_parts:  # the files beside one are not its own
            return False
        if self._hub_files is not None:
            return name in self._hub_files
        assert self._folder
        is_here = (self._folder / name).is_file()
        # The Hub's cache answers None unless a download has found that the model lacks the file.
        if not is_here and self._offline_because and self._cached(name) is None:
            raise self._never_downloaded(name, "so it is not known whether the model has one")
        return is_here

    def is_known_to_have(self, name: str) -> bool:
        """For a file that transformers downloads if it exists, and never asks for otherwise."""
        try:
            return self.has(name)
        except CheckpointError:
            return False

    def find(self, name: str) -> Path | None:
        if not self.has(name):
            return None
        path = self._folder / name if self._folder else self._download(name, self.revision)
        if not path.exists():
            raise self._never_downloaded(name, "and is needed")
        try:
            path.open("rb").close()  # the libraries that read it would call it damaged
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
        return path

    def require(self, name: str, remedy: str = "") -> Path:
        if path := self.find(name):
            return path
        raise CheckpointError(f"{self._folder or self.name} has no {name}. {remedy}".strip())

    def note_downloaded(self) -> None:
        """Makes this commit the one that its branch or tag means offline. A download under that name records it."""
        if self._folder or self._is_noted:  # an export may write many bundles, and this asks the Hub
            return
        if name := next(filter(self.has, (CONFIG, ADAPTER_CONFIG, *self._gguf_parts)), None):
            self._download(name, self._asked_revision)
        self._is_noted = True

    def _blob(self, name: str) -> Blob:
        locate = partial(self.require, name, "All parts of a split GGUF file must lie side by side.")
        if self._folder or not self.has(name) or isinstance(self._cached(name), str):
            return LocalBlob(locate())
        url = huggingface_hub.hf_hub_url(self._repository, name, revision=self.revision)
        return HubBlob(name, url, locate, partial(self._failure, name))

    def _look_up(self) -> None:
        try:
            info = huggingface_hub.model_info(self._repository, revision=self.revision, timeout=30)
        except Exception as error:  # the Hub's errors, and those of the HTTP library beneath it
            self._use_earlier_download(error)
            return
        self._hub_files = {file.rfilename for file in info.siblings or ()}
        self._asked_revision = self.revision
        self._gguf_parts = tagged_parts(self._repository, self._hub_files, self._tag)
        # An earlier download must serve offline until an export has fetched all of this commit.
        if not self._gguf_parts and not self._earlier_config():
            self.note_downloaded()
        self.revision = info.sha  # so that all files come from one commit
        if self._saved_listing() != self._hub_files:
            save_record(self._listing_path(), json.dumps(sorted(self._hub_files)), quietly=True)

    def _use_earlier_download(self, error: Exception) -> None:
        config = self._earlier_config()
        if not (folder := config.parent if config else self._earlier_gguf()):
            lead = f"{self.name} is not a folder, and Hugging Face does not give it"
            raise CheckpointError(self._refusal(error) or f"{lead}: {_first_line(error)}") from error
        self._folder, self._offline_because, self.revision = folder, _first_line(error), folder.name
        self._hub_files = self._saved_listing()
        at_hand = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
        self._gguf_parts = tagged_parts(self._repository, self._hub_files or at_hand, self._tag)

    def _earlier_config(self) -> Path | None:
        return next((Path(x) for x in map(self._cached, (CONFIG, ADAPTER_CONFIG)) if isinstance(x, str)), None)

    def _earlier_gguf(self) -> Path | None:
        """The folder of the revision's GGUF downloads. The Hub's cache is asked by name, so each name is tried."""
        cache = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{self._repository.replace('/', '--')}")
        for folder in cache.glob("snapshots/*"):
            for path in folder.rglob(f"*{SUFFIX}"):
                if self._cached(path.relative_to(folder).as_posix()) == str(path):
                    return folder
        return None

    def _cached(self, name: str) -> object:
        return huggingface_hub.try_to_load_from_cache(self._repository, name, revision=self.revision)

    def _listing_path(self) -> Path:
        """Where the list of the model's files is saved: in Hugging Face's cache, so that it is copied with them."""
        commit = f"{self._repository}@{self.revision}"
        return Path(huggingface_hub.constants.HF_ASSETS_CACHE, "edgekit", f"{fingerprint(commit)}.json")

    def _saved_listing(self) -> set[str] | None:
        """The model's file names as edgekit saved them, or else as later versions of `hf download` do."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            return set(json.loads(self._listing_path().read_bytes()))
        with contextlib.suppress(Exception):  # the earlier ones lack both the function and its error
            return {
                file.path for file in huggingface_hub.get_cached_repo_tree(self._repository, revision=self.revision)
            }
        return None

    def _never_downloaded(self, name: str, consequence: str) -> CheckpointError:
        remedy = "" if self._hub_files else f", or name the folder {self._folder} if you know that it is whole"
        return CheckpointError(
            f"{name} of {self.name} was never downloaded, {consequence}. Run this once with a network{remedy}. "
            f"Hugging Face cannot be reached: {self._offline_because}"
        )

    def _download(self, name: str, revision: str | None) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(self._repository, name, revision=revision))
        except Exception as error:
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise ResourceError(f"The disk is full, so {name} of {self.name} cannot be downloaded.") from error
            raise self._failure(name, error) from error

    def _failure(self, name: str, error: Exception) -> CheckpointError:
        return CheckpointError(self._refusal(error) or f"Cannot download {name} of {self.name}: {_first_line(error)}")

    def _refusal(self, error: Exception) -> str | None:
        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        if isinstance(error, GatedRepoError):
            return f"{self.name} is gated. Accept its terms on huggingface.co, and {log_in}."
        if isinstance(error, RepositoryNotFoundError):
            return f"{self.name} is not a folder, and Hugging Face has no such model. If it is private, {log_in}."
        if isinstance(error, RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision!r}."
        return None


def local_copy(model: str, revision: str | None) -> str:
    """The folder that `model` is, or that holds its last download. The network is not used."""
    if user_path(model).is_dir():
        return model
    with contextlib.suppress(ValueError):  # of a name that is no hub id
        if isinstance(config := huggingface_hub.try_to_load_from_cache(model, CONFIG, revision=revision), str):
            return str(Path(config).parent)
    raise CheckpointError(f"{model} is not on this machine.")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
