"""The pytest-benchmark suite. `qfast bench` runs it, once for each process that the rows need.

Machines are noisy, so every round times a copy, the row's rival and the row in turn, and a ratio
is the median of the rounds' ratios.
"""

import statistics
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import pytest
import torch

from qfast._cli.format_files import as_text

from .rows.row import Row
from .rows.targets import rows
from .settings import Outcome, Settings
from .work import rounding
from .work.calls import SEED, Call

_SETTINGS = Settings.from_environment()
_FORMATS = list(map(as_text, _SETTINGS.formats))

# A short call is repeated until a round of it lasts this long. A GPU's round is longer, since
# it starts from an empty queue.
_ROUND_SECONDS = {"cpu": 0.002, "cuda": 0.01}
_FEWEST_ROUNDS = 5


@lru_cache(maxsize=4)
def _tensors(elements: int, dtype: torch.dtype, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Normally distributed inputs, and an output whose pages are resident."""
    x = torch.randn(elements, generator=torch.Generator().manual_seed(SEED)).to(device, dtype)
    return x, torch.zeros_like(x)


class _Timed:
    def __init__(self, call: Callable[[], Any], device: str) -> None:
        self._call, self._device, self.repeats = call, device, 1
        self.seconds()  # the first call may import, derive constants or fault pages in
        once = self.seconds()
        once = min(once, self.seconds()) if once < _ROUND_SECONDS[device] else once
        self.repeats = max(round(_ROUND_SECONDS[device] / once), 1)
        self.round_seconds = once * self.repeats

    def run(self) -> None:
        call = self._call
        for _ in range(self.repeats):
            call()
        if self._device == "cuda":
            torch.cuda.synchronize()

    def seconds(self) -> float:
        start = time.perf_counter()
        self.run()
        return (time.perf_counter() - start) / self.repeats


@pytest.mark.parametrize(
    "row",
    [row for row in rows(_SETTINGS.quick, _SETTINGS.threads, _FORMATS) if row.id in _SETTINGS.rows],
    ids=lambda row: row.id,
)
def test_row(benchmark: Any, row: Row) -> None:
    _SETTINGS.report(row.id)
    try:
        _SETTINGS.report(row.id, _measure(benchmark, row))
    except Exception as error:
        _SETTINGS.report(row.id, repr(error))
        raise


def _measure(benchmark: Any, row: Row) -> Outcome:
    torch.set_num_threads(row.threads or _SETTINGS.threads)
    x, out = _tensors(row.elements, row.dtype, row.device)
    call = row.work(x, out)
    checked, wrong = _check(call, out)
    # A peer's differences are a finding. There is no point in timing a wrong result of our own.
    if wrong and not row.peer:
        return f"its result differs from qref's in {wrong} of {checked} sampled elements"

    subject = _Timed(call.run, row.device)
    theirs = _tensors(row.elements, row.versus.dtype or row.dtype, row.device)
    rivals = {"ratio": _Timed(row.versus.work(*theirs).run, row.device)}
    if row.streams and row.versus.work is not rounding.copy:
        rivals = {"copy": _Timed(rounding.copy(x, out).run, row.device)} | rivals
    times: dict[str, list[float]] = {name: [] for name in rivals}

    def time_rivals() -> None:
        for name, rival in rivals.items():
            times[name].append(rival.seconds())

    # A row with a target gets five times as long.
    each = sum(timed.round_seconds for timed in (subject, *rivals.values()))
    allowed = _SETTINGS.row_seconds * (1 if row.versus.met(1) is None else 5) / each
    rounds = max(min(_SETTINGS.rounds, int(allowed)), _FEWEST_ROUNDS)
    benchmark.pedantic(subject.run, setup=time_rivals, rounds=rounds)
    seconds = [total / subject.repeats for total in benchmark.stats.stats.data]
    ratios = {
        name: [mine / other for mine, other in zip(seconds, series, strict=True)]
        for name, series in times.items()
    }
    low, ratio, high = statistics.quantiles(ratios["ratio"], method="inclusive")
    to_copy = "copy" if "copy" in times else "ratio"
    return {
        "seconds": statistics.median(seconds),
        "ratio": ratio,
        "ratio_quartiles": [low, high],
        "copy_seconds": statistics.median(times[to_copy]) if row.streams else None,
        "copy_ratio": statistics.median(ratios[to_copy]) if row.streams else None,
        "rounds": rounds,
        "checked": checked,
        "differing": wrong,
    }


def _check(call: Call, out: torch.Tensor) -> tuple[int, int]:
    """How many elements were compared with qref's, and how many differ."""
    assert call.check is not None
    out.fill_(torch.nan)  # what an earlier row left there must not pass for this one's result
    torch.manual_seed(SEED)
    right = call.check(call.run())
    return right.size, int((~right).sum())
