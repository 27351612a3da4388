"""`qfast bench`."""

import time
from argparse import Namespace
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from qfast import Cast
from qfast._backends.choice import CPU, backend_for, cuda_unavailable
from qfast._cli.files import check_outputs
from qfast._cli.format_files import spec_of
from qfast._cli.reports.documents import escaped, new_document, write
from qfast._cli.terminal import UsageError, checking_usage, progress_bar, results_console
from qfast._plan.dtypes import dtype_name
from qref._formats import check_int

from .launch import Lost, measure
from .reports.compare import Baseline
from .reports.page import page
from .reports.report import print_report
from .rows.row import Row
from .rows.targets import rows
from .settings import Outcome
from .work.calls import SEED
from .work.peers import COMPILING


def main(arguments: Namespace) -> int:
    with checking_usage():
        threads = check_int("--threads", arguments.threads, 1, 1024)
        backend = backend_for(CPU)
        for spec in arguments.format:
            Cast(spec)  # refuses bad text, and a rule that has no kernel
    check_outputs(json=arguments.json, html=arguments.html)
    needed = ["pytest", "pytest_benchmark", *(["matplotlib"] if arguments.html else [])]
    if not all(map(find_spec, needed)):
        raise UsageError("`qfast bench` needs the `bench` extra: pip install '.[bench]'")
    chosen = _chosen(arguments)
    entries = [_entry(row, threads, _excuse(row, arguments.quick)) for row in chosen]
    baseline = (
        Baseline(arguments.compare, arguments.tolerance, entries) if arguments.compare else None
    )

    start = time.perf_counter()
    lost: list[str] = []
    with progress_bar() as show:
        waiting = [
            row for row, entry in zip(chosen, entries, strict=True) if entry["status"] is None
        ]
        outcomes = _measure(waiting, arguments, show, lost)
        entries = [
            _entry(row, threads, outcomes[row.id]) if row.id in outcomes else entry
            for row, entry in zip(chosen, entries, strict=True)
        ]
        if baseline:
            # Time each flagged row again: a busy machine's slowness passes, a regression stays.
            suspects = {row.id: i for i, row in enumerate(chosen) if baseline.regressed(entries[i])}
            for name, outcome in _measure(
                [chosen[i] for i in suspects.values()], arguments, show, lost
            ).items():
                again = _entry(chosen[suspects[name]], threads, outcome)
                if again["status"] == "timed" and not baseline.regressed(again):
                    entries[suspects[name]] = again

    document = new_document("bench", SEED, dict.fromkeys(row.peer for row in waiting if row.peer))
    document |= {"backend": backend, "threads": threads, "quick": arguments.quick}
    document |= {"seconds": round(time.perf_counter() - start, 1), "rows": entries}
    document["comparison"] = baseline.comparison(document) if baseline else None
    try:
        print_report(results_console(), escaped(document))
    finally:
        write(document, arguments, page)
    if lost:
        raise UsageError(
            f"some rows were not timed: {lost[0]}. It may have been killed, or have run out of "
            "memory or of room in the temporary folder"
        )
    # A missed target or a broken peer is only reported. A broken row of qfast's own fails the run.
    broken = any(entry["status"] == "broken" and not entry["peer"] for entry in entries)
    return int(broken or bool(baseline and document["comparison"]["regressions"]))


def _chosen(arguments: Namespace) -> list[Row]:
    every = rows(arguments.quick, arguments.threads, arguments.format)
    chosen = [row for row in every if arguments.device in (None, row.device)]
    if not chosen:
        raise UsageError(f"the CUDA backend is not usable here: {cuda_unavailable()}")
    chosen = [row for row in chosen if arguments.rows.lower() in row.id.lower()]
    if not chosen:
        raise UsageError(f"no row has {arguments.rows!r} in its section or name")
    return chosen


def _measure(
    chosen: list[Row], arguments: Namespace, show: Callable[[str, int, int], None], lost: list[str]
) -> dict[str, Outcome]:
    """Adds to `lost` the reason for each of qfast's own rows whose process ended too soon."""
    own = {row.id for row in chosen if not row.peer}
    outcomes: dict[str, Outcome] = {}
    specs = [spec_of(text, anywhere=True) for text in arguments.format]
    for process in dict.fromkeys(row.process for row in chosen):
        ids = [row.id for row in chosen if row.process == process]

        def progress(row: str, index: int) -> None:
            show(row, len(outcomes) + index, len(chosen))

        for row, outcome in measure(
            ids, arguments.quick, arguments.threads, specs, progress
        ).items():
            outcomes[row] = outcome if isinstance(outcome, dict) else f"broken: {outcome}"
            if isinstance(outcome, Lost) and row in own:
                lost.append(outcome)
    return outcomes


def _excuse(row: Row, quick: bool) -> str | None:
    """Why a row will not run."""
    if (package := row.peer or row.needs) and not find_spec(package):
        return "missing: not installed"
    if quick and row.peer in COMPILING:
        return "skipped: it compiles at import, which --quick does not wait for"
    if quick and row.compiled:
        return "skipped: --quick does not wait for torch.compile"
    return None


def _entry(row: Row, threads: int, outcome: Outcome) -> dict[str, Any]:
    """A row as the report stores it."""
    entry = {
        name: getattr(row, name)
        for name in (
            "section",
            "name",
            "peer",
            "device",
            "elements",
            "series",
            "compiled",
            "contest",
        )
    }
    entry |= {"dtype": dtype_name(row.dtype), "threads": row.threads or threads}
    entry |= {"bytes": 2 * row.elements * row.dtype.itemsize if row.streams else None}
    entry |= {
        "versus": row.versus.name,
        "at_most": row.versus.at_most,
        "at_least": row.versus.at_least,
    }
    if isinstance(outcome, dict):
        return entry | {"status": "timed", "met": row.versus.met(outcome["ratio"])} | outcome
    status, _, reason = (outcome or "").partition(": ")
    return entry | {"status": status or None, "reason": reason}
