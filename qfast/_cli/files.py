"""Writing the files that the commands make."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .terminal import UsageError


def check_outputs(**paths: str | None) -> None:
    """Refuses a path that cannot be written, before a long run starts. Each key names a flag."""
    seen: dict[Path, str] = {}
    for flag, path in paths.items():
        if path is None:
            continue
        target = Path(os.path.realpath(path))
        problem = None
        if os.path.isdir(target) or path.endswith(os.sep):
            problem = "it is a folder"
        elif not os.path.isdir(target.parent) and not _is_stream(path):
            problem = f"there is no folder {target.parent}"
        elif not _is_stream(path) and not os.access(target.parent, os.W_OK):
            problem = f"{target.parent} is not writable"
        elif seen.setdefault(target, flag) != flag:
            problem = f"--{seen[target]} names the same file"
        if problem:
            raise UsageError(f"cannot write --{flag} {path}: {problem}")


def check_apart(source: str | None, **paths: str | None) -> None:
    """Refuses an output that would overwrite `source`, the file being read."""
    for flag, path in paths.items():
        if source and path and os.path.realpath(path) == os.path.realpath(source):
            raise UsageError(f"cannot write --{flag} {path}: it is the file being read")


@contextmanager
def replacing(path: str, binary: bool = False) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` only once it is whole."""
    text: dict[str, Any] = {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    mode, options = ("wb", {}) if binary else ("w", text)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".qfast-{secrets.token_hex(8)}.tmp")
    try:
        if _is_stream(path):
            with open(path, mode, **options) as file:
                yield file
            return
        try:
            with draft.open(mode, **options) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def naming_temporary_folder() -> Iterator[None]:
    """For code that writes temporary files, whose errors do not say which disk is full."""
    try:
        yield
    except OSError as error:
        raise OSError(
            f"cannot work in the temporary folder {tempfile.gettempdir()}: "
            f"{error.strerror or error}. TMPDIR can name another"
        ) from None


def _is_stream(path: str) -> bool:
    """A device or a pipe, which must be written to and not replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
