"""What `qfast bench` tells the suite's process, and how results come back."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

_VARIABLE = "QFAST_BENCH_SETTINGS"

# A row's figures, or why there are none, or None while it runs.
Outcome = dict[str, Any] | str | None


@dataclass(frozen=True)
class Settings:
    rows: list[str]
    quick: bool
    threads: int
    formats: list[str]  # of --format, with any file that defines one
    log: str  # written a line at a time, so that a crash loses only the row that crashed

    @property
    def rounds(self) -> int:
        return 11 if self.quick else 41

    @property
    def row_seconds(self) -> float:
        """A row that would take longer gets fewer rounds."""
        return 0.4 if self.quick else 1.5

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self))}

    @staticmethod
    def from_environment() -> "Settings":
        if _VARIABLE not in os.environ:
            raise RuntimeError("this suite is run by `qfast bench`")
        return Settings(**json.loads(os.environ[_VARIABLE]))

    def report(self, row: str, outcome: Outcome = None) -> None:
        with Path(self.log).open("a", encoding="utf-8") as log:
            log.write(json.dumps([row, outcome]) + "\n")

    def outcomes(self) -> dict[str, Outcome]:
        path = Path(self.log)
        lines = path.read_text("utf-8").split("\n")[:-1] if path.exists() else []
        return dict(map(json.loads, lines))
