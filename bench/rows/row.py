"""One line of the report."""

from dataclasses import dataclass

import torch

from ..work.calls import Work
from ..work.peers import COMPILING


@dataclass(frozen=True)
class Versus:
    """What a row's time is divided by, and the bound on that ratio."""

    name: str
    work: Work
    at_most: float | None = None
    at_least: float | None = None
    dtype: torch.dtype | None = None  # if it is not the row's

    def met(self, ratio: float) -> bool | None:
        if self.at_most is not None:
            return ratio <= self.at_most
        return None if self.at_least is None else ratio >= self.at_least


@dataclass(frozen=True)
class Row:
    """Stored reports know it by its section and name, which change only with what it times."""

    section: str
    name: str
    work: Work
    elements: int
    versus: Versus
    dtype: torch.dtype = torch.float32
    peer: str | None = None  # the package that it times
    needs: str | None = None  # a package that one of qfast's own rows cannot run without
    device: str = "cpu"
    threads: int | None = None  # if it is for another number than the run's
    streams: bool = True  # whether it reads and writes each element once, as a copy does
    series: str | None = None  # its line in the plot against size
    compiled: bool = False  # by `torch.compile`
    contest: str | None = None  # the line of the headline that this peer competes for

    @property
    def id(self) -> str:
        return f"{self.section}: {self.name}"

    @property
    def process(self) -> str:
        if self.compiled:
            return "compiled"
        return self.peer if self.peer in COMPILING else "main"
