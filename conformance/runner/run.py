"""One conformance run, from its options to its report."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from qfast._cli.format_files import spec_of
from qfast._cli.reports.documents import Document, new_document
from qref import Scaled
from qref._formats import STOCHASTIC_MODES

from ..cases.selection import Selection
from ..expected.results import Tally, largest
from ..oracles import Oracle
from ..subjects.judge import Diagnosis, Host, as_subject, judge
from ..subjects.setting import Setting
from ..subjects.subject import Subject
from ..subjects.terms import Terms
from .journal import Journal
from .pairs import pair_dtype
from .schedule import Progress, Schedule
from .workers import default_workers


class Run:
    """A run that checks backends and oracles. `document` reports what it has done so far."""

    def __init__(
        self, selection: Selection, subjects: Sequence[Subject], oracles: Sequence[Oracle] = ()
    ) -> None:
        self.selection, self.schedule = selection, Schedule(selection, subjects, oracles)
        self.complete, self._start = False, time.perf_counter()

    def identity(self) -> object:
        """What a run must share with this one, to go on from its journal."""
        return self.selection, self.options(), [tally.as_dict() for tally in self.schedule.tallies]

    def options(self) -> dict[str, Any]:
        """With the level and the seed, all that the shards of one run must share.

        Devices and timeouts are left out, since shards may run on different GPUs.
        """
        selection, subjects = self.selection, self.schedule.subjects
        return {
            "formats": list(map(str, selection.formats)),
            "roundings": list(selection.roundings),
            "overflow": selection.overflow,
            "backends": [subject.name for subject in subjects if subject.role == "backend"],
            "oracles": [oracle.name for oracle in self.schedule.oracles],
            "subject": None,
        }

    def finish(self, progress: Progress, journal: Journal | None) -> None:
        self.schedule.finish(progress, default_workers(), journal)
        self.complete = True

    def tallies(self) -> list[Tally]:
        return self.schedule.tallies

    def document(self) -> Document:
        selection, tallies = self.selection, self.tallies()
        packages = [oracle.package for oracle in self.schedule.oracles if oracle.package]
        clean = not any(tally.failed or tally.errors for tally in tallies)
        cases = sum(tally.cases for tally in tallies)
        return new_document("conformance", selection.seed, packages) | {
            "level": selection.level,
            "shard": list(selection.shard),
            "options": self.options(),
            "seconds": round(time.perf_counter() - self._start, 2),
            "complete": self.complete,
            "tasks": {
                "all": len(self.schedule.tasks),
                "done": self.schedule.done,
                "resumed": self.schedule.resumed,
            },
            "passed": self.complete and clean and cases > 0,
            "cases": cases,
            "mismatches": sum(tally.failed for tally in tallies),
            "unchecked": sum(tally.unchecked for tally in tallies),
            "largest_ulp": largest(tally.largest_ulp for tally in tallies),
            "checks": list(map(self._check, tallies)),
            "diagnosis": None,
        }

    def _check(self, tally: Tally) -> dict[str, Any]:
        check = tally.as_dict()
        for cell in check["cells"]:
            for mismatch in cell["first"]:
                mismatch["replay"] = self._replay(tally, cell, mismatch)
        return check

    def _replay(self, tally: Tally, cell: dict[str, Any], mismatch: dict[str, Any]) -> str | None:
        selection = self.selection
        command = ["qfast", "conformance", "--format", spec_of(cell["format"])]
        command += ["--rounding", cell["rounding"], "--overflow", mismatch["overflow"]]
        command += ["--seed", str(selection.seed)]
        if selection.level > 1:
            command += ["--level", str(selection.level)]
        if selection.level == 3 and selection.shard[1] > 1:
            command += ["--shard", "{}/{}".format(*selection.shard)]
        if tally.role != "audit":
            command += [f"--{tally.role}", tally.name]
        if tally.device not in ("cpu", tally.name):
            command += ["--device", tally.device]
        return shlex.join(command)


class SubjectRun(Run):
    """A run that checks the user's own function."""

    def __init__(
        self, selection: Selection, host: Host, terms: Terms, device: str, bits: int
    ) -> None:
        note = f"(every {terms.input} input)"
        if isinstance(selection.formats[0], Scaled):
            note = f"(every pair of {pair_dtype(terms)} values)".replace("torch.", "")
        if selection.shard[1] > 1:
            note = "(a shard of the inputs)"
        super().__init__(selection, [as_subject(host, terms, device, note)])
        self._host, self._bits, self._terms = host, bits, terms
        self._judged: list[Tally] = []
        self._diagnosis = Diagnosis()
        if selection.level == 1:
            self.schedule.tasks, self.schedule.tallies = [], []

    def options(self) -> dict[str, Any]:
        terms = asdict(self._terms) | {"ignore": list(self._terms.ignore)}
        return super().options() | {"subject": self._host.name, "random_bits": self._bits} | terms

    def identity(self) -> object:
        return super().identity(), getattr(self._host, "stamp", None)

    def finish(self, progress: Progress, journal: Journal | None) -> None:
        selection, (subject,) = self.selection, self.schedule.subjects
        found = (
            self.schedule.finish(progress, 1, journal)[0].mismatches if self.schedule.tasks else []
        )
        progress(subject.name, self.schedule.done, self.schedule.done + 1)
        target = subject_target(selection)
        tally, self._diagnosis = judge(subject, target, self._bits, selection.seed, found)
        self._judged, self.complete = [tally], True

    def tallies(self) -> list[Tally]:
        return self._judged + self.schedule.tallies

    def document(self) -> Document:
        return super().document() | {"diagnosis": asdict(self._diagnosis)}

    def _replay(self, tally: Tally, cell: dict[str, Any], mismatch: dict[str, Any]) -> str | None:
        if not hasattr(self._host, "stamp"):  # a function object has no name to import it by
            return None
        flags = ["--random-bits", str(self._bits)] * (cell["rounding"] in STOCHASTIC_MODES)
        flags += self._terms.flags()
        return f"{super()._replay(tally, cell, mismatch)} {shlex.join(flags)}".rstrip()


def subject_target(selection: Selection) -> Setting:
    """Raises ValueError for a selection that a subject cannot follow."""
    if len(selection.formats) != 1 or len(selection.roundings) != 1:
        raise ValueError(
            "a subject is told no format or mode, so give one --format and at most one --rounding"
        )
    if selection.level == 2:
        raise ValueError("level 2 sweeps formats, which a subject cannot follow. Use level 1 or 3")
    if selection.level == 1 and selection.shard != (1, 1):
        raise ValueError("a subject's run can be split only at level 3")
    return Setting(selection.formats[0], selection.roundings[0], selection.overflow or "standard")
