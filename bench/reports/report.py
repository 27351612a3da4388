"""The text of a speed report, which the terminal and the page share."""

import math
from collections import defaultdict
from itertools import groupby
from typing import Any

from rich.console import Console

from qfast._cli.reports.documents import Document
from qfast._cli.terminal import new_table

from . import headline

Entry = dict[str, Any]

HEADINGS = (">ns/element", ">GB/s", ">x copy", ">Ratio", ">Spread", "to", "Check", "Target")
LEGEND = (
    "GB/s counts one read and one write. A ratio is the row's time over the other's: the median of "
    "the rounds. Its spread is half the distance between their quartiles. Check compares a sample "
    "of the result with qref's, bit for bit. The whole result of torch, torchao, ml_dtypes and "
    "gfloat is compared with qfast's too."
)

_LONGEST_REASON = 300


def check_stored(document: Document) -> None:
    """Raises ValueError if a stored report has a figure that no timing can give."""
    for entry in document["rows"]:
        if entry["status"] == "timed":
            figures = (entry["seconds"], entry["ratio"], *entry["ratio_quartiles"])
            if not all(0 < figure < math.inf for figure in figures):
                raise ValueError("a time or a ratio is not a positive number")


def print_report(console: Console, document: Document) -> None:
    """This module prints a document's text as it is, so pass one that has been `escaped`."""
    machine, versions = document["machine"], document["versions"]
    console.print(
        f"qfast on {document['backend']}, threads: {document['threads']}, {machine['processor']}"
    )
    if machine["gpu"]:
        console.print(f"GPU: {machine['gpu']}")
    console.print(", ".join(f"{name} {version}" for name, version in versions.items()))
    if lines := headline.lines(document):
        table = new_table(headline.TITLE, *headline.HEADINGS)
        for line in lines:
            table.add_row(*line)
        console.print()
        console.print(table)
    for section, entries in sections(document):
        table = new_table(section, *HEADINGS)
        for entry in entries:
            style = (
                "yellow" if entry["status"] != "timed" else "red" if entry["met"] is False else None
            )
            table.add_row(entry["name"], *cells(entry), style=style)
        console.print()
        console.print(table)
    console.print(
        "", LEGEND, *excuses(document), verdict(document), *comparison(document), sep="\n"
    )


def sections(document: Document) -> list[tuple[str, list[Entry]]]:
    grouped = groupby(document["rows"], lambda entry: entry["section"])
    return [(section, list(entries)) for section, entries in grouped]


def cells(entry: Entry) -> list[str]:
    if entry["status"] != "timed":
        return [*"-------", entry["status"]]
    seconds, ratio, (low, high) = entry["seconds"], entry["ratio"], entry["ratio_quartiles"]
    speeds = [f"{seconds * 1e3:.2f} ms", "", ""]
    if entry["bytes"]:
        each, bandwidth = seconds / entry["elements"] * 1e9, entry["bytes"] / seconds / 1e9
        speeds = [f"{each:.3f}", f"{bandwidth:.2f}", f"{entry['copy_ratio']:.2f}"]
    check = f"{entry['differing']} of {entry['checked']} differ" if entry["differing"] else "ok"
    target = ""
    if entry["met"] is not None:
        bound = f"<= {entry['at_most']:.3g}" if entry["at_most"] else f">= {entry['at_least']}"
        if (entry["device"], entry["versus"]) == ("cuda", "copy_"):  # a share of its bandwidth
            bound = f"{1 / ratio:.1%} >= {1 / entry['at_most']:.0%}"
        target = f"{bound} {'met' if entry['met'] else 'MISSED'}"
    figure = f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.3f}"
    return [*speeds, figure, f"{(high - low) / 2 / ratio:.0%}", entry["versus"], check, target]


def excuses(document: Document) -> list[str]:
    """A line for each reason that some rows were not timed, naming those rows."""
    reasons = defaultdict(list)
    for entry in document["rows"]:
        if entry["status"] != "timed":
            who = entry["peer"] or f"{entry['section']}: {entry['name']}"
            reasons[entry["status"], entry["reason"][:_LONGEST_REASON]].append(who)
    return [
        f"{', '.join(dict.fromkeys(names))}: {status}: {reason}"
        for (status, reason), names in reasons.items()
    ]


def verdict(document: Document) -> str:
    verdicts = [entry.get("met") for entry in document["rows"]]
    return f"Targets: {verdicts.count(True)} met, {verdicts.count(False)} missed."


def comparison(document: Document) -> list[str]:
    if not (found := document["comparison"]):
        return []
    lines = [
        f"REGRESSION: {r['row']}: {r['old']:.3g} x {r['versus']} became {r['new']:.3g}, "
        f"so qfast is {r['slowdown'] - 1:.0%} slower"
        for r in found["regressions"]
    ]
    lines.append(
        f"Against {found['file']}: {len(lines)} of {found['compared']} rows are more than "
        f"{found['tolerance']:.0%} worse, measured twice."
    )
    if not found["same_machine"]:
        lines.append("That report is from another processor or backend.")
    return lines
