"""The part of a project that a guest sees: a copy of chosen files, never the folder itself.

Masks over the real folder would miss a file that appears later, and an editor's save lifts one.
"""

import fcntl
import logging
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from stepwire import ConfigurationError
from stepwire_temporal.sandbox.policy import MEGABYTE

log = logging.getLogger(__name__)

MAX_FILES = 20_000
MAX_MEGABYTES = 256

_PREFIX = "stepwire-sandbox-"
_UNSHARED_FOLDERS = ("__pycache__", "node_modules")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_PRIVATE_NAME = re.compile(r"\..*|.*\.(env|key|p12|pfx|rdb|aof)|.*-(wal|shm|journal)", re.I | re.S)
_PRIVATE_KEY = re.compile(rb"PRIVATE KEY-----(\s|\\n)+[\w+/:-]{10}")


class Snapshot:
    """A copy, in `folder`, of the files of `project` that a guest may read.

    Args:
        read: Files and folders, relative to the project.
        sources: Whether to take every Python file too.
        secrets: A file that holds one of these is left out.
    """

    def __init__(
        self, project: Path, read: Sequence[str], *, sources: bool, secrets: Collection[str]
    ) -> None:
        if project == Path(project.root):
            raise ConfigurationError("The sandbox needs a project folder: do not start it in /.")
        self.project = project
        self._secrets = [os.fsencode(secret) for secret in secrets]
        self._taken: set[Path] = set()
        self._size = 0
        self.folder, lock = _locked_folder()
        self.close = weakref.finalize(self, _remove, self.folder, lock)
        for entry in read:
            self._take_entry(entry)
        if sources:
            self._take_all(path for path in _walk(project) if path.suffix == ".py")

    def _take_entry(self, entry: str) -> None:
        path = Path(os.path.normpath(self.project / entry.strip()))
        problem: str | None = None
        if not path.is_relative_to(self.project):
            problem = f"is outside the project's folder, {self.project}"
        elif not os.path.lexists(path):
            problem = f"is not a file or a folder in {self.project}"
        elif path.is_dir() and not self._fault_of_path(path):
            self._take_all(_walk(path))
        else:
            problem = self._take(path)
        if problem:
            raise ConfigurationError(f"Sandbox policy: files.read has {entry!r}, which {problem}.")

    def _take_all(self, paths: Iterator[Path]) -> None:
        for path in paths:
            if problem := self._take(path):
                log.warning("The guest cannot read %s, which %s.", path, problem)

    def _take(self, path: Path) -> str | None:
        """Copy a file, or say why not."""
        if path in self._taken:
            return None
        if problem := self._fault_of_path(path):
            return problem
        if not (path.is_file() and os.access(path, os.R_OK)):
            return "is not a plain, readable file"
        status = path.stat()
        self._check_size(status.st_size)
        content = path.read_bytes()
        if content.startswith(b"SQLite format 3\0"):
            return "is an SQLite database, as the ledger and the relay's store are"
        if _PRIVATE_KEY.search(content) or any(secret in content for secret in self._secrets):
            return "holds one of the host's secrets"
        copy = self.folder / path.relative_to(self.project)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
        copy.chmod(status.st_mode & 0o700 | 0o400)
        self._taken.add(path)
        self._size += len(content)
        return None

    def _fault_of_path(self, path: Path) -> str | None:
        target = Path(os.path.realpath(path))
        if not target.is_relative_to(self.project):
            return "is a link that leaves the project's folder"
        names = (*path.relative_to(self.project).parts, *target.relative_to(self.project).parts)
        if any(map(_PRIVATE_NAME.fullmatch, names)):
            return "is hidden, or named like a file of secrets or of a store"
        return None

    def _check_size(self, size: int) -> None:
        if len(self._taken) >= MAX_FILES or self._size + size > MAX_MEGABYTES * MEGABYTE:
            raise ConfigurationError(
                f"A guest can be given {MAX_FILES:,} files and {MAX_MEGABYTES} MB, and "
                f"{self.project} has more. Start in a smaller folder, or shorten files.read."
            )


def _walk(top: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if _is_shared(Path(folder, name))]
        yield from (Path(folder, name) for name in names if not name.startswith("."))


def _is_shared(folder: Path) -> bool:
    is_environment = any(os.path.lexists(folder / mark) for mark in _ENVIRONMENT_MARKS)
    return not (folder.name.startswith(".") or folder.name in _UNSHARED_FOLDERS or is_environment)


def _locked_folder() -> tuple[Path, int]:
    """The lock keeps cleaners away, and its absence marks what a killed worker left behind."""
    for abandoned in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if any(abandoned.iterdir()):  # an empty one may be about to get its lock
                _remove(abandoned, _lock(abandoned))
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    return folder, _lock(folder)


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove(folder: Path, lock: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os.close(lock)
