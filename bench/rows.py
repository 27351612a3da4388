"""What is timed, and the targets. The targets are for 2 threads."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

import qfast

from . import work
from .work import Work, ours

LARGE, MEDIUM, SMALL = 1 << 24, 1 << 20, 64

# Each compiles at import, and their extensions share a name, so each gets a process of its own.
COMPILING_PEERS = ("qtorch", "qtorch_plus")

_FAMILIES = ("e4m3", "fixed(8,4)", "posit8")


@dataclass(frozen=True)
class Versus:
    """What a row's time is divided by, and the bound on that ratio. It runs on float32."""

    name: str
    work: Work
    at_most: float | None = None
    at_least: float | None = None

    def met(self, ratio: float) -> bool | None:
        if self.at_most is not None:
            return ratio <= self.at_most
        return None if self.at_least is None else ratio >= self.at_least


@dataclass(frozen=True)
class Row:
    section: str
    name: str
    work: Work
    elements: int
    versus: Versus
    dtype: torch.dtype = torch.float32
    peer: str | None = None  # the package that it needs

    @property
    def id(self) -> str:
        return f"{self.section}: {self.name}"

    @property
    def process(self) -> str:
        return self.peer if self.peer in COMPILING_PEERS else "main"


def rows(quick: bool) -> list[Row]:
    return [*_modes(quick), *_dtypes(quick), *_allocating(), *_peers(), *_small()]


def _modes(quick: bool) -> Iterator[Row]:
    for fmt in _FAMILIES:
        for mode in ("nearest_even", "stochastic") if quick else qfast.ROUNDING_MODES:
            versus = Versus("copy_", work.copy, at_most=1.6 if "stochastic" in mode else 1.25)
            run = ours(fmt, mode, allocates=False)
            yield Row("2^24 float32, out=", f"{fmt} {mode}", run, LARGE, versus)


def _dtypes(quick: bool) -> Iterator[Row]:
    for fmt in _FAMILIES[:1] if quick else _FAMILIES:
        for mode in ("nearest_even",) if quick else ("nearest_even", "stochastic"):
            run = ours(fmt, mode, allocates=False)
            for dtype, bound in ((torch.float16, 1), (torch.bfloat16, 1), (torch.float64, 3)):
                name = f"{fmt} {mode}, {str(dtype).removeprefix('torch.')}"
                versus = Versus("float32", run, at_most=bound)
                yield Row("2^24 other dtypes, out=", name, run, LARGE, versus, dtype)


def _allocating() -> Iterator[Row]:
    for mode in ("nearest_even", "stochastic"):
        versus = Versus("clone", work.clone, at_most=1)
        yield Row("2^24 float32, allocating", f"e4m3 {mode}", ours("e4m3", mode), LARGE, versus)


def _peers() -> Iterator[Row]:
    section = "2^20 float32, allocating"
    nearest, stochastic, posit = ours("e4m3"), ours("e4m3", "stochastic"), ours("posit(8,1)")

    def peer(package: str, name: str, theirs: Work, mine: Work, times: float | None = None) -> Row:
        versus = Versus("qfast", mine, at_least=times)
        return Row(section, f"{package} {name}", theirs, MEDIUM, versus, peer=package)

    for name, run in (("e4m3", nearest), ("e4m3 stochastic", stochastic), ("posit(8,1)", posit)):
        yield Row(section, f"qfast {name}", run, MEDIUM, Versus("clone", work.clone))
    yield peer("torch", "e4m3 round trip", work.torch_round_trip, nearest, 10)
    yield peer("ml_dtypes", "e4m3 round trip", work.ml_dtypes_round_trip, nearest)
    yield peer("gfloat", "e4m3", work.gfloat_round, nearest)
    for package in COMPILING_PEERS:
        for mode, mine, times in (("nearest", nearest, 30), ("stochastic", stochastic, 60)):
            theirs = work.qpytorch(package, "float_quantize", 4, 3, rounding=mode)
            yield peer(package, f"(4,3) {mode}", theirs, mine, times)
    yield peer(
        "qtorch_plus",
        "posit(8,1)",
        work.qpytorch("qtorch_plus", "posit_quantize", 8, 1),
        posit,
        100,
    )


def _small() -> Iterator[Row]:
    versus = Versus("torch", work.torch_round_trip, at_most=1.5)
    yield Row("64 float32, allocating", "e4m3 nearest_even", ours("e4m3"), SMALL, versus)
