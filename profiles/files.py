"""Files that are checked against their hashes. A large one is hashed again only when it is copied or written to."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from edgekit.profiles.cache import cache_folder, fingerprint, save_record

_LARGE = 8 << 20


@dataclass(frozen=True)
class FileRecord:
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileRecord":
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
            return cls(file.tell(), digest.hexdigest())

    def fault(self, path: Path, *, rehash: bool = False) -> str | None:
        """What is wrong with the file, in words that follow its name."""
        try:
            if (size := path.stat().st_size) != self.size or not size:
                return f"has {size} bytes and should have {self.size}"
            if not rehash and self.size >= _LARGE and self._receipt(path).is_file():
                return None
            if FileRecord.of(path) != self:
                return "does not match its hash"
        except OSError as error:
            return f"cannot be read ({error.strerror})"
        self.note_verified(path)
        return None

    def note_verified(self, path: Path) -> None:
        """Without a receipt a load is only slower, so a cache that is read-only is not remarked on."""
        if self.size >= _LARGE:
            save_record(self._receipt(path), "", quietly=True)

    def _receipt(self, path: Path) -> Path:
        status = path.stat()
        return cache_folder() / "verified" / fingerprint(self, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
