"""A model's folder: reading stays inside it, and a save replaces the earlier one as a whole."""

import os
import secrets
import shutil
import stat
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from reprlib import repr as brief

from ..text_table import printable

# While a save moves its files in, this folder has links to all of the earlier save's.
EARLIER = ".qfast-earlier"
_ADDED = ".added"  # in that folder: the names that the earlier save did not have
_DRAFT = ".qfast-draft"

Writer = Callable[[Path], object]


class Folder:
    """Gives the paths of files inside a folder, and refuses any that leads out."""

    def __init__(self, path: Path) -> None:
        self.path, root = path, Path(os.path.realpath(path))
        self._allowed = [root]
        # A snapshot in Hugging Face's cache is all links, to its repository's blobs. Those may be
        # links in turn, to blobs that the whole cache shares.
        for parent in (root, *root.parents):
            repository = parent.parent.parent
            if parent.parent.name == "snapshots" and repository.name.startswith("models--"):
                self._allowed += [repository / "blobs", repository.parent / "blobs"]
                break
        earlier = path / EARLIER
        if not earlier.is_symlink() and earlier.is_dir() and len(os.listdir(earlier)) > 1:
            warnings.warn(
                f"a save to {path} did not finish, so this reads the one before it", stacklevel=3
            )
            self.path = earlier

    def names(self) -> list[str]:
        return sorted(name for name in os.listdir(self.path) if not name.startswith("."))

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def file(self, name: str, named_by: str | None = None) -> Path:
        source = "" if named_by is None else f", which {named_by} names,"
        for parsed in (PurePosixPath(name), PureWindowsPath(name)):
            if parsed.anchor or ".." in parsed.parts or "\0" in name:
                raise ValueError(f"the file {brief(name)}{source} is outside {self.path}")
        path = self.path / name
        real = Path(os.path.realpath(path))
        if not any(real.is_relative_to(root) for root in self._allowed):
            raise ValueError(
                printable(f"{path} is a link to {real}, outside the folder. Copy the file in")
            )
        if not real.exists():
            raise FileNotFoundError(printable(f"{name}{source} is missing from {self.path}"))
        if not real.is_file():
            raise ValueError(printable(f"{path} is not an ordinary file"))
        return path


def replace_file(path: Path, data: bytes) -> None:
    """The file takes the place of `path` only once it is whole."""
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(data)
        return
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    draft = target.with_name(f".qfast-{secrets.token_hex(8)}.tmp")
    try:
        draft.write_bytes(data)
        _sync(draft)
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def replace_save(folder: Path, plan: Callable[[], tuple[Mapping[str, Writer], list[str]]]) -> None:
    """`plan()` gives the files to write, and the names of those to remove. No other is touched.

    Files leave in the reverse of the order in which they come, so the last is never there with
    only some of the others.
    """
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        try:
            _roll_back(folder)
            files, earlier = plan()
            _replace(folder, files, [name for name in earlier if os.path.lexists(folder / name)])
        except BaseException:
            _roll_back(folder)
            for path in made:
                with suppress(OSError):
                    path.rmdir()
            raise


def _replace(folder: Path, files: Mapping[str, Writer], old: list[str]) -> None:
    draft = folder / _DRAFT
    links = draft / "earlier"
    links.mkdir(parents=True)
    added = links / _ADDED
    added.write_text("\n".join(name for name in files if name not in old), "utf-8")
    for name, write in files.items():
        write(draft / name)
        _sync(draft / name)
        # safetensors makes files that only their owner can read.
        (draft / name).chmod(stat.S_IMODE((folder / name if name in old else added).stat().st_mode))
    for name in old:
        _duplicate(folder / name, links / name)
    os.replace(links, folder / EARLIER)
    for name in reversed(old):
        (folder / name).unlink()
    for name in files:
        os.replace(draft / name, folder / name)
    os.replace(folder / EARLIER, links)  # from here on, the new save stands
    shutil.rmtree(draft)


def _roll_back(folder: Path) -> None:
    """Undoes a save that did not finish. If this is cut short too, it can be run again."""
    draft, earlier = folder / _DRAFT, folder / EARLIER
    if draft.exists():
        shutil.rmtree(draft)
    if earlier.is_symlink() or not earlier.is_dir():
        return
    kept = [name for name in os.listdir(earlier) if name != _ADDED]
    added = (earlier / _ADDED).read_text("utf-8").splitlines()
    for name in set(os.listdir(folder)) & {*kept, *added}:
        (folder / name).unlink()
    for name in kept:
        _duplicate(earlier / name, folder / name)
    os.rename(earlier, draft)
    shutil.rmtree(draft)


def _duplicate(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # a file system with no hard links
        shutil.copy2(source, target)


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Saves to one folder take turns, as when every rank makes one."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
