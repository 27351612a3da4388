"""The speed report, as a page."""

import base64
import io
import math
import statistics
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qfast._cli.reports.documents import Document
from qfast._cli.reports.pages import render
from qfast._cli.terminal import UsageError

from . import headline, report


def page(document: Document) -> str:
    plots = []
    for section, entries in report.sections(document):
        timed = [entry for entry in entries if entry["series"] and entry["status"] == "timed"]
        if timed:
            plots.append((section, base64.b64encode(bandwidth_plot(timed)).decode()))
    template = Path(__file__).with_name("page.html")
    return render(template, document=document, report=report, headline=headline, plots=plots)


def bandwidth_plot(entries: list[dict[str, Any]]) -> bytes:
    """Bandwidth against size, as SVG.

    A point is a copy's median bandwidth at that size, divided by the row's time ratio to a copy.
    Ratios are steadier than times on a busy machine.
    """
    if not find_spec("matplotlib"):
        raise UsageError("this page needs the `bench` extra: pip install '.[bench]'")
    from matplotlib.figure import Figure

    copies, lines = defaultdict(list), defaultdict(list)
    for entry in entries:
        power = math.log2(entry["elements"])
        copies[power].append(entry["bytes"] / entry["copy_seconds"] / 1e9)
        lines[entry["series"]].append((power, entry["ratio"], *entry["ratio_quartiles"]))
    ceiling = {power: statistics.median(found) for power, found in sorted(copies.items())}

    figure = Figure(figsize=(8.5, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="float32 elements", ylabel="GB/s, read and written")
    axes.plot(list(ceiling), list(ceiling.values()), "k--")
    for points in lines.values():
        powers = [point[0] for point in points]
        middle, fast, slow = ([ceiling[p[0]] / p[i] for p in points] for i in (1, 2, 3))
        (line,) = axes.plot(powers, middle, ".-")
        axes.fill_between(powers, slow, fast, color=line.get_color(), alpha=0.2, linewidth=0)
    ticks = list(ceiling)[:: 1 + len(ceiling) // 12]
    axes.set_xticks(ticks, [f"$2^{{{power:.0f}}}$" for power in ticks])
    axes.set_ylim(0)
    axes.grid(alpha=0.3)
    # Names are set afterwards, since matplotlib reads `$...$` as math and drops a leading `_`.
    legend = axes.legend(axes.lines, ["name"] * len(axes.lines))
    for text, name in zip(legend.get_texts(), ["copy_, the ceiling", *lines], strict=True):
        text.set(text=name, parse_math=False)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return svg.getvalue()
