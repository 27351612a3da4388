"""A plot of where a format's values lie, and of the error of rounding to them."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qref._formats import Format, ListedFormat, Scaled, display_name

from .._ops.quantize import quantize
from .files import replacing
from .terminal import UsageError

_KINDS = ("png", "svg", "pdf")
_LISTED_BITS = 12
_COLUMNS, _SAMPLES = 1000, 64  # across the plot, and within each column


def plot_format(fmt: Format, path: str) -> None:
    kind = Path(path).suffix[1:].lower()
    if kind not in _KINDS:
        raise UsageError(f"--plot needs a name that ends in .png, .svg or .pdf, got {path}")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("--plot needs the `plot` extra: pip install '.[plot]'") from None
    title = display_name(fmt)
    if isinstance(fmt, Scaled):
        fmt, title = fmt.element, f"{title}: its elements, at a scale of 1"
    sign = 1 if fmt.max > 0 else -1
    exponents, errors, values = survey(fmt, sign)

    figure = Figure(figsize=(9, 4.8), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(1, 4))
    top.set(title=title, yticks=[], ylabel="values" if fmt.bits <= _LISTED_BITS else "some\nvalues")
    top.vlines(np.log2(values), 0, 1, linewidth=0.6)
    bottom.fill_between(exponents, errors, step="mid", linewidth=0.6, edgecolor="C0", alpha=0.6)
    bottom.set_yscale("log", base=2)
    bottom.set_ylim(max(np.percentile(errors, 10) / 8, 2.0**-64), max(min(errors.max(), 16), 1) * 2)
    bottom.set(xlabel=f"log2 of {'x' if sign > 0 else '-x'}", ylabel="relative error, to nearest")
    bottom.set_xlim(exponents[0], exponents[-1])
    bottom.grid(alpha=0.3)
    with replacing(path, binary=True) as file:
        figure.savefig(file, format=kind, dpi=120)


def survey(fmt: Format, sign: int) -> tuple[NDArray[np.float64], ...]:
    """Each column's log2 |x| and largest relative error, and the magnitudes of the values."""
    largest = max(sign * fmt.max, sign * fmt.min) or 1.0
    low = max(math.log2(fmt.smallest_subnormal or 1.0) - 2, -1074)
    edges = np.linspace(low, min(math.log2(largest) + 2, 1023.999), _COLUMNS + 1)
    inside = np.random.default_rng(0).random((_COLUMNS, _SAMPLES))
    x = sign * np.exp2(edges[:-1, None] + np.diff(edges)[:, None] * inside)
    rounded = quantize(x, fmt, overflow="saturate")
    # A sample has been rounded to float64 already, which hides the error of a format as fine.
    errors = np.maximum(np.abs(rounded / x - 1), np.spacing(x) / x / 2).max(axis=1)
    listed = fmt.bits <= _LISTED_BITS or isinstance(fmt, ListedFormat)
    values = sign * (np.array(fmt.values()) if listed else np.unique(rounded[:, :2]))
    return (edges[:-1] + edges[1:]) / 2, errors, values[values > 0]
