"""Compares a run with a stored one. Times differ from day to day, so only ratios are compared."""

import math
from typing import Any

from qfast._cli.reports.documents import Document, blaming, read
from qfast._cli.terminal import UsageError

from .report import check_stored

Entry = dict[str, Any]


def _key(entry: Entry) -> tuple[str, str, int]:
    return entry["section"], entry["name"], entry["threads"]


class Baseline:
    def __init__(self, path: str, tolerance: float, planned: list[Entry]) -> None:
        if not 0 <= tolerance < math.inf:
            raise UsageError(
                f"--tolerance must be a share from 0 up, such as 0.25, got {tolerance}"
            )
        self._path, self._tolerance, self._old = path, tolerance, read(path)
        if self._old["report"] != "bench":
            raise UsageError(
                f"{path} is a report of `qfast {self._old['report']}`, not of `qfast bench`"
            )
        with blaming(path):
            check_stored(self._old)
            timed = [entry for entry in self._old["rows"] if entry["status"] == "timed"]
            self._ratios = {_key(entry): float(entry["ratio"]) for entry in timed}
            self._where = self._old["machine"]["processor"], self._old["backend"]
        if not any(_key(entry) in self._ratios for entry in planned if entry["status"] is None):
            raise UsageError(f"{path} timed none of these rows on this number of threads")

    def _slowdown(self, entry: Entry, ratio: float) -> float:
        """How much slower qfast has become. In a peer's row, qfast's time is the divisor."""
        change = ratio / self._ratios[_key(entry)]
        return 1 / change if entry["peer"] else change

    def _shared(self, entry: Entry) -> bool:
        return entry["status"] == "timed" and _key(entry) in self._ratios

    def regressed(self, entry: Entry) -> bool:
        """Both quartiles are worse than the old ratio, by more than the tolerance."""
        return self._shared(entry) and all(
            self._slowdown(entry, ratio) > 1 + self._tolerance for ratio in entry["ratio_quartiles"]
        )

    def comparison(self, new: Document) -> dict[str, Any]:
        return {
            "file": self._path,
            "tolerance": self._tolerance,
            "same_machine": self._where == (new["machine"]["processor"], new["backend"]),
            "compared": sum(map(self._shared, new["rows"])),
            "regressions": [
                {
                    "row": f"{entry['section']}: {entry['name']}",
                    "versus": entry["versus"],
                    "old": self._ratios[_key(entry)],
                    "new": entry["ratio"],
                    "slowdown": self._slowdown(entry, entry["ratio"]),
                }
                for entry in filter(self.regressed, new["rows"])
            ],
        }
