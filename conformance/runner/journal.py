"""Keeps the finished tasks of a long run, so that the same command goes on where it stopped.

A journal is named by a digest of the run's options, the machine and the code, so a result is never
carried over to code that did not give it. It is deleted when its run ends.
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
from qfast._cli.info import processor

from ..expected.results import Tally
from ..subjects.stamps import stamps

_VERSION = 1


class Journal:
    def __init__(self, *identity: object) -> None:
        machine = (platform.node(), processor(), torch.__version__, np.__version__)
        digest = hashlib.sha256(repr((_VERSION, identity, machine, _code())).encode()).hexdigest()
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = os.environ.get("QFAST_JOURNALS") or Path(cache, "qfast")
        self.path = Path(folder, f"conformance-{digest[:24]}.jsonl")
        self.writable = True

    def finished(self) -> dict[int, list[Tally]]:
        tasks = {}
        with suppress(OSError), self.path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, TypeError, KeyError):  # a line that was cut short
                    index, tallies = json.loads(line)
                    tasks[index] = [Tally.from_dict(tally) for tally in tallies]
        return tasks

    def keep(self, index: int, tallies: list[Tally]) -> None:
        if not self.writable:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps([index, [tally.as_dict() for tally in tallies]]))
        except OSError as error:
            self.writable = False
            print(f"qfast: this run cannot be resumed: {error}", file=sys.stderr)

    def discard(self) -> None:
        with suppress(OSError):
            self.path.unlink()


def _code() -> str:
    folders = {*qfast.__path__, *qref.__path__, str(Path(__file__).parent.parent)}
    files = [path for folder in folders for path in Path(folder).rglob("*")]
    native = getattr(sys.modules.get("qfast._native"), "__file__", None)
    files += Path(native).parent.glob("_*native*") if native else ()
    return stamps([path for path in files if path.suffix in (".py", ".so", ".pyd")])
