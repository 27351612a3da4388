"""The pytest-benchmark suite. `qfast bench` runs it, once for each process that the rows need.

Machines are noisy, so every round times a copy, the row's rival and the row in turn, and a ratio
is the median of the rounds' ratios.
"""

import statistics
import time
from functools import cache
from typing import Any

import pytest
import torch

from . import work
from .rows import Row, rows
from .settings import Settings

_SETTINGS = Settings.from_environment()

# A short call is repeated until a round of it lasts this long. A GPU's round is longer, since
# it starts from an empty queue.
_ROUND_SECONDS = {"cpu": 0.002, "cuda": 0.02}


@cache
def _tensors(elements: int, dtype: torch.dtype, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Normally distributed inputs, and an output whose pages are resident."""
    x = torch.randn(elements, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    return x, torch.zeros_like(x)


class _Timed:
    def __init__(self, call: work.Call, device: str) -> None:
        self._call, self._device, self.repeats = call, device, 1
        self.seconds()  # the first call may import, derive constants or fault pages in
        self.repeats = max(round(_ROUND_SECONDS[device] / min(self.seconds(), self.seconds())), 1)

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
    [row for row in rows(_SETTINGS.quick) if row.id in _SETTINGS.rows],
    ids=lambda row: row.id,
)
def test_row(benchmark: Any, row: Row) -> None:
    _SETTINGS.report(row.id)
    try:
        _SETTINGS.report(row.id, _measure(benchmark, row))
    except Exception as error:
        _SETTINGS.report(row.id, repr(error))
        raise


def _measure(benchmark: Any, row: Row) -> dict[str, float]:
    torch.set_num_threads(row.threads or _SETTINGS.threads)
    own, float32 = (
        _tensors(row.elements, dtype, row.device) for dtype in (row.dtype, torch.float32)
    )
    subject = _Timed(row.work(*own), row.device)
    rivals = {"copy": _Timed(work.copy(*own), row.device)}
    if row.versus.work is not work.copy:
        rivals["versus"] = _Timed(row.versus.work(*float32), row.device)
    times: dict[str, list[float]] = {name: [] for name in rivals}

    def time_rivals() -> None:
        for name, rival in rivals.items():
            times[name].append(rival.seconds())

    benchmark.pedantic(subject.run, setup=time_rivals, rounds=_SETTINGS.rounds)
    seconds = [total / subject.repeats for total in benchmark.stats.stats.data]
    figures = {
        name: statistics.median(mine / theirs for mine, theirs in zip(seconds, series, strict=True))
        for name, series in times.items()
    }
    return {"seconds": statistics.median(seconds), "versus": figures["copy"]} | figures
