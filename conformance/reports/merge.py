"""The reports of a run's shards, as one report of the whole run."""

import json
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from qfast._cli.reports.documents import Document, blaming
from qfast._cli.terminal import UsageError

from ..expected.results import Tally, largest

_MOST_LISTED = 8
_PART, _WHOLE = "(a shard of the inputs)", "(every shard of the inputs)"
_UNKNOWN_OPTIONS = (
    "Not checked: that the shards had the same --format, --rounding, --overflow and "
    "--random-bits. The qfast that wrote them did not record its options."
)


class _Shard(NamedTuple):
    path: str
    document: Document
    number: int
    out_of: int
    shared: dict[str, Any]  # what every shard of one run has alike
    tallies: list[Tally]


def merge(reports: Sequence[tuple[str, Document]]) -> Document:
    """Takes each file's name and its report, which `check_stored` has accepted.

    Raises UsageError unless they are all the shards of one run, once each, and each is complete.
    """
    shards = sorted((_shard(*report) for report in reports), key=lambda shard: shard.number)
    _check_one_run(shards)
    _check_all_there(shards)
    first = shards[0].document
    if "options" not in first:
        _check_formats(shards)
    with blaming(f"one of {_listed([shard.path for shard in shards])}"):
        return _combined(shards)


def _shard(path: str, document: Document) -> _Shard:
    with blaming(path):
        number, count = document["shard"]
        if not (type(number) is type(count) is int and 1 <= number <= count):
            raise ValueError(f"there is no shard {number} of {count}")
        tasks, checks = document["tasks"], document["checks"]
        if document["complete"] and tasks["done"] != tasks["all"]:
            raise ValueError("it is marked complete, but has tasks left")
        tallies = list(map(Tally.from_dict, checks))
        if any(len(t.cells) != len(c["cells"]) for t, c in zip(tallies, checks, strict=True)):
            raise ValueError("it has a cell twice")
        shared = {
            "qfast version": document["versions"]["qfast"],
            "record of its options": "options" in document,
            "level": document["level"],
            "seed": document["seed"],
            "number of shards": count,
            **document.get("options", {}),
        }
        # An interrupted subject lacks the check that comes last.
        shared["checks"] = list(dict.fromkeys(f"{t.role} {t.name}" for t in tallies))
        return _Shard(path, document, number, count, shared, tallies)


def _check_one_run(shards: list[_Shard]) -> None:
    first = shards[0]
    for shard in shards[1:]:
        for name in first.shared | shard.shared:
            ours, theirs = first.shared.get(name), shard.shared.get(name)
            if ours != theirs:
                raise UsageError(
                    f"{first.path} and {shard.path} are not shards of one run. They differ in "
                    f"{name}: {json.dumps(ours):.200} and {json.dumps(theirs):.200}. "
                    "Run every shard with the same qfast and options"
                )


def _check_all_there(shards: list[_Shard]) -> None:
    count, paths, problems = shards[0].out_of, dict[int, str](), []
    for shard in shards:
        which = f"shard {shard.number} of {count}"
        if shard.number in paths:
            problems.append(f"{paths[shard.number]} and {shard.path} are both {which}, so give one")
        elif not shard.document["complete"]:
            problems.append(f"{shard.path}, {which}, was interrupted, so run it again")
        paths[shard.number] = shard.path
    if absent := count - len(paths):
        missing = list(islice((n for n in range(1, count + 1) if n not in paths), _MOST_LISTED))
        problems.insert(
            0,
            f"shard{'s' * (absent > 1)} {_listed(missing, absent)} of {count} "
            f"{'are' if absent > 1 else 'is'} missing, so add the report of "
            f"--shard {missing[0]}/{count}{' and the rest' * (absent > 1)}",
        )
    if problems:
        failed = [s.path for s in shards if any(t.failed or t.errors for t in s.tallies)]
        also = f". These have already FAILED: {_listed(failed)}" * bool(failed)
        raise UsageError(f"no verdict: {'; '.join(problems[:_MOST_LISTED])}{also}")


def _check_formats(shards: list[_Shard]) -> None:
    """What the cells can tell of options that were not recorded."""
    level, holders = shards[0].document["level"], dict[str, _Shard]()
    answered = [shard for shard in shards if not any(tally.errors for tally in shard.tallies)]
    for shard in answered:
        cells = _cells(shard)
        # Level 1 gives each format to one shard, and level 3 gives every one to each.
        if level == 3 and cells != _cells(answered[0]):
            other, sign = answered[0], "cover other formats or modes"
        elif level == 1 and (both := sorted(holders.keys() & {fmt for fmt, _ in cells})):
            other, sign = holders[both[0]], f"both cover {both[0]:.200}"
        else:
            holders |= {fmt: shard for fmt, _ in cells}
            continue
        raise UsageError(
            f"{other.path} and {shard.path} are not shards of one run, since they {sign}. "
            "Run every shard with the same options"
        )


def _cells(shard: _Shard) -> set[tuple[str, str]]:
    return {key for tally in shard.tallies for key in tally.cells}


def _combined(shards: list[_Shard]) -> Document:
    documents = [shard.document for shard in shards]
    columns = list(zip(*(shard.tallies for shard in shards), strict=True))
    tallies, diagnosed = list(map(_total, columns)), documents[0]
    if tallies[0].role == "subject":
        # Each shard also gives a subject all of level 1. That counts once, at its worst.
        worst = max(shards, key=lambda s: (bool(s.tallies[0].errors), s.tallies[0].failed))
        tallies[0], diagnosed = worst.tallies[0], worst.document
    cases = sum(tally.cases for tally in tallies)
    own = ("shard", "created", "seconds", "machine", "versions")
    return documents[0] | {
        "created": max(document["created"] for document in documents),
        "shard": [1, 1],
        "shards": [{name: document[name] for name in own} for document in documents],
        "notes": _notes(documents),
        "seconds": round(sum(document["seconds"] for document in documents), 2),
        "tasks": {
            name: sum(document["tasks"][name] for document in documents)
            for name in ("all", "done", "resumed")
        },
        "passed": cases > 0 and not any(tally.failed or tally.errors for tally in tallies),
        "cases": cases,
        "mismatches": sum(tally.failed for tally in tallies),
        "unchecked": sum(tally.unchecked for tally in tallies),
        "largest_ulp": largest(tally.largest_ulp for tally in tallies),
        "checks": [tally.as_dict() for tally in tallies],
        "diagnosis": diagnosed["diagnosis"],
    }


def _total(parts: Sequence[Tally]) -> Tally:
    """One check over all the shards. An oracle that any of them lacked is unavailable."""
    notes = dict.fromkeys(part.note.replace(_PART, _WHOLE) for part in parts if part.note)
    devices = dict.fromkeys(part.device for part in parts)
    total = Tally(parts[0].role, parts[0].name, ", ".join(notes), device=", ".join(devices))
    if lacking := [number for number, part in enumerate(parts, 1) if part.unavailable]:
        where = f" in shard{'s' * (len(lacking) > 1)} {_listed(lacking)}"
        total.unavailable = f"{parts[lacking[0] - 1].unavailable}{where * (len(parts) > 1)}"
    for part in parts:
        total.add(part)
    return total


def _notes(documents: list[Document]) -> list[str]:
    first = documents[0]
    if len(documents) == 1:
        return first.get("notes", [])
    notes = [f"Merged from all {len(documents):,} shards. The time is their sum."]
    if any(each[key] != first[key] for each in documents for key in ("machine", "versions")):
        notes.append("Their machines or packages differ. The JSON has each one's under `shards`.")
    return notes + [_UNKNOWN_OPTIONS] * ("options" not in first)


def _listed(items: Sequence[object], count: int | None = None) -> str:
    more = (count or len(items)) - _MOST_LISTED
    return ", ".join(map(str, items[:_MOST_LISTED])) + f" and {more:,} more" * (more > 0)
