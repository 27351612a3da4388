"""Keeps the finished tasks of a long run, so that the same command goes on where it stopped.

A journal is named by a digest of the run's options, the machine and the code, so a result is never
carried over to code that did not give it. It is deleted when its run ends.

Each line is `[task, tallies, checksum]`. Its results go into the verdict without being run again,
so a line that is not exactly what this run's `keep` wrote is refused.
"""

import hashlib
import json
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

import qfast
import qref
from qfast._cli.format_files import loaded_files
from qfast._cli.info import processor
from qfast._cli.terminal import UsageError, note

from ..expected.results import Tally
from ..subjects.stamps import stamps

_VERSION = 2


class Journal:
    def __init__(self, *identity: object) -> None:
        machine = (platform.node(), processor(), torch.__version__, np.__version__)
        digest = hashlib.sha256(repr((_VERSION, identity, machine, _code())).encode()).hexdigest()
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = os.environ.get("QFAST_JOURNALS") or Path(cache, "qfast")
        self.path = Path(folder, f"conformance-{digest[:24]}.jsonl")
        self.writable, self._discarded = True, False

    def finished(self, task_count: int) -> dict[int, list[Tally]]:
        """The tallies of each task that an earlier run finished."""
        data = b""
        with suppress(OSError):  # with no journal to read, every task is run
            data = b"" if self._discarded else self.path.read_bytes().rstrip()
        tasks, lines = {}, data.split(b"\n")
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                index, tallies, checksum = json.loads(line)
                if checksum != self._checksum(index, tallies) or index not in range(task_count):
                    raise ValueError("not an entry of this run")
                tasks[index] = [Tally.from_dict(tally) for tally in tallies]
            except (ValueError, TypeError, LookupError, RecursionError) as error:
                is_cut = isinstance(error, json.JSONDecodeError) and line.startswith(b"[")
                if not (is_cut and number == len(lines)):
                    raise UsageError(
                        f"the journal {self.path} is damaged at line {number}. "
                        "Give --restart to discard it and start again"
                    ) from None
                # An interruption cut this line. Once others follow it, it would look like damage.
                with suppress(OSError):
                    os.truncate(self.path, len(data) - len(line))
        return tasks

    def _checksum(self, index: object, tallies: object) -> str:
        return hashlib.sha256(json.dumps([self.path.name, index, tallies]).encode()).hexdigest()

    def keep(self, index: int, tallies: list[Tally]) -> None:
        if not self.writable:
            return
        stored = [tally.as_dict() for tally in tallies]
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps([index, stored, self._checksum(index, stored)]))
        except OSError as error:
            self.writable = False
            note(f"this run cannot be resumed: cannot write {self.path}: {error.strerror}")

    def discard(self) -> None:
        self._discarded = True  # even if the file cannot be deleted
        with suppress(OSError):
            self.path.unlink()


def _code() -> str:
    """A digest that changes when a source file or a compiled module of qfast or qref does,
    or a file that defines a format."""
    folders = [Path(qfast.__file__).parent, Path(qref.__file__).parent, Path(__file__).parents[1]]
    files = [path for folder in folders for path in folder.rglob("*")]
    files += loaded_files()
    native = getattr(sys.modules.get("qfast._native"), "__file__", None)
    files += Path(native).parent.glob("_*native*") if native else ()
    return stamps([path for path in files if path.suffix in (".py", ".so", ".pyd")])
