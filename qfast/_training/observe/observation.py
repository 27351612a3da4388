"""`observe`, and the statistics that it returns."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from os import PathLike
from typing import Any, Self

from torch.nn import Module

from qref._formats import display_name

from ..casts.cast import Cast, CastSpec, as_cast, refuse_state
from ..simulate.modules.membership import listen
from ..text_table import text_table
from .eager import run_eagerly
from .recorder import Key, Recorder
from .statistics import LOWEST_EXPONENT, Effect, TensorStatistics

_HEADINGS = (
    "Module",
    "Op",
    "Role",
    ">Smallest",
    ">Largest",
    ">RMS",
    "Format",
    ">Error",
    ">Underflowed",
    ">Saturated",
)


class Observation:
    """What `observe` returns. It prints as a table. As a context manager, it stops on exit."""

    def __init__(self, model: Module, candidates: list[Cast]) -> None:
        self._recorder = Recorder(candidates)
        self._order = [name for name, _ in model.named_modules()]
        with ExitStack() as undo:
            undo.callback(listen(model, self._recorder))
            undo.callback(run_eagerly(self._recorder))
            self._undo = undo.pop_all()

    def remove(self) -> None:
        """Stop observing. The statistics stay."""
        self._recorder.active = False
        self._undo.close()

    def reset(self) -> None:
        """Forget the statistics so far, and go on observing."""
        self._recorder.reset()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the statistics so far, and observes nothing."""
        recorder = Recorder(self._recorder.candidates)
        recorder.statistics = self._recorder.read()
        return vars(self) | {"_recorder": recorder, "_undo": ExitStack()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.remove()

    def records(self) -> list[dict[str, Any]]:
        """A dict of plain values for each module, role and format: see docs/observing.md."""
        return [
            _describe(key, stats) | _describe_effect(effect)
            for key, stats in self._sorted_statistics()
            for effect in stats.effects or [None]  # type: ignore[list-item]
        ]

    def plot(
        self, path: str | PathLike[str] | None = None, *, modules: str = "*", roles: str = "*"
    ) -> Any:
        """A matplotlib figure of exponent histograms against each format's range, saved to `path`.

        `modules` and `roles` are globs that choose the panels.
        """
        from .plot import plot

        return plot(self._sorted_statistics(), path, modules, roles)

    def _sorted_statistics(self) -> list[tuple[Key, TensorStatistics]]:
        """In the model's order, with each module's forward pass first."""
        place = {name: index for index, name in enumerate(self._order)}
        items = self._recorder.read().items()
        return sorted(
            items,
            key=lambda item: (place[item[0].module], item[0].role.startswith("grad"), item[0].role),
        )

    def __repr__(self) -> str:
        rows, last = [], None
        for r in self.records():
            where = [r["module"] or "(model)", r["op"], r["role"]]
            tensor = where + [f"{r[name]:.2e}" for name in ("smallest", "largest", "rms")]
            effect = [""] * 4
            if r["format"]:
                rounding = "" if r["rounding"] == "nearest_even" else f" {r['rounding']}"
                effect = [r["format"] + rounding + " (in use)" * r["in_use"]]
                effect += [
                    f"{r[name]:.2%}" for name in ("relative_error", "underflowed", "saturated")
                ]
            rows.append((tensor if where != last else [""] * len(tensor)) + effect)
            last = where
        return text_table(_HEADINGS, rows) if rows else "Nothing has been observed."


Observation.__module__ = "qfast"


def _describe(key: Key, stats: TensorStatistics) -> dict[str, Any]:
    bins = stats.histogram.nonzero()[:, 0].tolist()
    return key._asdict() | {
        "direction": "backward" if key.role.startswith("grad_") else "forward",
        "calls": stats.calls,
        "count": stats.count,
        "zeros": stats.zeros,
        "not_finite": stats.not_finite,
        "smallest": stats.smallest if bins else 0.0,
        "largest": stats.largest,
        "rms": stats.norm / math.sqrt(max(stats.count - stats.not_finite, 1)),
        "histogram": {index + LOWEST_EXPONENT: int(stats.histogram[index]) for index in bins},
    }


def _describe_effect(effect: Effect | None) -> dict[str, Any]:
    if effect is None:
        names = (
            "format",
            "rounding",
            "relative_error",
            "largest_error",
            "underflowed",
            "saturated",
        )
        return dict.fromkeys(names) | {"in_use": False}
    return {
        "format": display_name(effect.cast.fmt),
        "rounding": effect.cast.rounding,
        "relative_error": effect.error_norm / effect.norm if effect.norm else 0.0,
        "largest_error": effect.largest_error,
        "underflowed": effect.underflowed / max(effect.count, 1),
        "saturated": effect.saturated / max(effect.count, 1),
        "in_use": effect.in_use,
    }


def observe(model: Module, candidates: Iterable[CastSpec] | CastSpec = ()) -> Observation:
    """Record each product's tensors, forward and backward, from now until the result is removed.

    Also each `Quantizer`, and each other result that a simulation rounds. Errors are measured for
    the cast in use, and for each of `candidates`. The run's results and random numbers are
    unchanged.
    """
    if not isinstance(model, Module):
        raise TypeError(f"the model must be a torch.nn.Module, got {type(model).__name__}")
    specs = [candidates] if isinstance(candidates, CastSpec) else candidates
    casts = [cast for spec in specs if (cast := as_cast("candidates", spec))]
    for cast in casts:
        refuse_state("candidates", cast, "observe")
    return Observation(model, casts)
