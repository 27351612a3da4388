"""What a speed report leads with: for each work, the fastest peer that gave right values."""

from collections import defaultdict
from typing import Any

from qfast._cli.reports.documents import Document

TITLE = "Beside the fastest right peer in this run"
HEADINGS = ("Peer", ">x qfast's time", "Not counted")


def lines(document: Document) -> list[list[str]]:
    contests = defaultdict(list)
    for entry in document["rows"]:
        if entry.get("contest"):
            contests[entry["contest"]].append(entry)
    return [[work, *_cells(entries)] for work, entries in contests.items()]


def _cells(entries: list[dict[str, Any]]) -> list[str]:
    right, others = [], defaultdict(list)
    for entry in entries:
        peer = entry["name"].rpartition(", ")[2]
        if entry["status"] != "timed":
            others[entry["status"]].append(peer)
        elif entry["differing"]:
            others["wrong"].append(peer)
        else:
            right.append((entry["seconds"], entry["ratio"], peer))
    left_out = "; ".join(f"{why}: {', '.join(peers)}" for why, peers in others.items())
    if not right:
        return ["none", "-", left_out]
    # Not by ratio: beside some peers, qfast's result lands in fresh pages and takes longer.
    _, ratio, peer = min(right)
    return [peer, f"{ratio:.2f}", left_out]
