"""The speed report, for a terminal."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from rich.console import Console

from qfast._terminal import new_table

from .rows import Row, Versus
from .settings import Outcome

_LONGEST_REASON = 300


def print_report(console: Console, rows: Sequence[Row], outcomes: dict[str, Outcome]) -> None:
    verdicts, reasons = [], defaultdict(list)
    for section, members in groupby(rows, lambda row: row.section):
        table = new_table(section, ">ns/element", ">GB/s", ">x copy", ">Ratio", "to", "Target")
        for row in members:
            figures = outcomes[row.id]
            if not isinstance(figures, dict):
                status, _, reason = str(figures).partition(": ")
                reasons[status, reason[:_LONGEST_REASON]].append(row.peer or row.id)
                table.add_row(row.name, *"-----", status, style="yellow")
                continue
            met = row.versus.met(figures["versus"])
            verdicts.append(met)
            table.add_row(
                row.name,
                *_speeds(row, figures),
                f"{figures['versus']:.2f}",
                row.versus.name,
                _target(row.versus, met),
                style="red" if met is False else None,
            )
        console.print()
        console.print(table)
    console.print(
        "\nGB/s counts one read and one write. A ratio is the row's time over the other's."
    )
    for (status, reason), names in reasons.items():
        console.print(f"{', '.join(dict.fromkeys(names))}: {status}: {reason}")
    console.print(f"Targets: {verdicts.count(True)} met, {verdicts.count(False)} missed.")


def _speeds(row: Row, figures: dict[str, float]) -> list[str]:
    seconds = figures["seconds"]
    if not row.streams:
        return [f"{seconds * 1e3:.2f} ms", "", ""]
    bandwidth = 2 * row.elements * row.dtype.itemsize / seconds / 1e9
    return [f"{seconds / row.elements * 1e9:.3f}", f"{bandwidth:.2f}", f"{figures['copy']:.2f}"]


def _target(versus: Versus, met: bool | None) -> str:
    if met is None:
        return ""
    bound = f"<= {versus.at_most:.3g}" if versus.at_most else f">= {versus.at_least}"
    return f"{bound} {'met' if met else 'MISSED'}"
