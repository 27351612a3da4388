"""Exponent histograms, with each format's range drawn under them."""

import math
from fnmatch import fnmatchcase
from typing import Any

from qref._formats import Scaled, display_name

from ..text_table import printable
from .recorder import Key
from .statistics import LOWEST_EXPONENT, Effect, TensorStatistics

_COLUMNS, _MOST_PANELS = 3, 90
# For names, in which matplotlib would otherwise take dollar signs and backslashes for TeX.
_LITERALLY = {"parse_math": False, "usetex": False}


def plot(
    statistics: list[tuple[Key, TensorStatistics]], path: Any, modules: str, roles: str
) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError(
            "plots need matplotlib, from the `plot` extra: pip install '.[plot]'"
        ) from None
    chosen = [
        (key, stats)
        for key, stats in statistics
        if fnmatchcase(key.module, modules) and fnmatchcase(key.role, roles) and stats.largest
    ]
    if not 0 < len(chosen) <= _MOST_PANELS:
        raise ValueError(
            f"modules={modules!r} and roles={roles!r} choose {len(chosen)} tensors that are not "
            f"all zero. A plot takes from 1 to {_MOST_PANELS}"
        )
    columns = min(len(chosen), _COLUMNS)
    rows = math.ceil(len(chosen) / columns)
    figure = Figure(figsize=(4.2 * columns, 2.4 * rows + 0.3), layout="constrained")
    for index, (key, stats) in enumerate(chosen):
        _panel(figure.add_subplot(rows, columns, index + 1), key, stats)
    figure.supxlabel("log2 of the magnitude", fontsize="medium")
    if path is not None:
        figure.savefig(path)
    return figure


def _panel(axes: Any, key: Key, stats: TensorStatistics) -> None:
    bins = stats.histogram.nonzero()[:, 0]
    shares = (stats.histogram[bins] / stats.count).tolist()
    exponents = (bins + LOWEST_EXPONENT).tolist()
    axes.bar(exponents, shares, width=1, align="edge", color="0.45")
    left, right = exponents[0] - 6, exponents[-1] + 10
    for row, effect in enumerate(stats.effects):
        height, (low, high, label) = -0.14 * max(shares) * (row + 1), _range(effect, stats)
        axes.plot(
            [low, high],
            [height] * 2,
            color=f"C{row}",
            linewidth=7,
            alpha=0.35,
            solid_capstyle="butt",
        )
        axes.text(left + 0.3, height, label, fontsize=7, va="center", clip_on=True, **_LITERALLY)
    axes.set_xlim(left, right)
    axes.set_ylim(-0.14 * max(shares) * (len(stats.effects) + 0.6), 1.05 * max(shares))
    axes.set_yticks([tick for tick in axes.get_yticks() if 0 <= tick <= max(shares)])
    title = f"{printable(key.module) or '(model)'}: {key.role}"
    axes.set_title(title, fontsize="medium", **_LITERALLY)


def _range(effect: Effect, stats: TensorStatistics) -> tuple[float, float, str]:
    cast, fmt = effect.cast, effect.cast.fmt
    low, high = math.log2(fmt.smallest_subnormal), math.log2(max(fmt.max, -fmt.min))
    label, shift = display_name(fmt)[:30] + " (in use)" * effect.in_use, 0.0
    if isinstance(fmt, Scaled):
        label, shift = f"{label}, largest block", math.log2(stats.largest) - high
    elif cast.scale is not None:
        shift = math.log2(float(cast.scale.max() if hasattr(cast.scale, "max") else cast.scale))
    return low + shift, high + shift, label
