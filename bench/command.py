"""`qfast bench`."""

from argparse import Namespace
from importlib.util import find_spec

import torch

import qfast
from qfast._backends import CPU, backend_for, cuda_unavailable
from qfast._info import installed_version, processor
from qfast._terminal import UsageError, checking_usage, progress_bar, results_console
from qref._formats import check_int

from .launch import measure
from .report import print_report
from .rows import COMPILING_PEERS, Row, rows
from .settings import Outcome


def main(arguments: Namespace) -> int:
    with checking_usage():
        threads = check_int("--threads", arguments.threads, 1, 1024)
        backend = backend_for(CPU)
    if not (find_spec("pytest") and find_spec("pytest_benchmark")):
        raise UsageError("`qfast bench` needs the `bench` extra: pip install '.[bench]'")

    chosen = [row for row in rows(arguments.quick) if arguments.device in (None, row.device)]
    if not chosen:
        raise UsageError(f"the CUDA backend is not usable here: {cuda_unavailable()}")
    chosen = [row for row in chosen if arguments.rows.lower() in row.id.lower()]
    if not chosen:
        raise UsageError(f"no row has {arguments.rows!r} in its section or name")
    outcomes: dict[str, Outcome] = {row.id: _excuse(row, arguments.quick) for row in chosen}
    runnable = [row for row in chosen if outcomes[row.id] is None]
    done = 0
    with progress_bar() as show:
        for process in dict.fromkeys(row.process for row in runnable):
            ids = [row.id for row in runnable if row.process == process]

            def progress(row: str, index: int, before: int = done) -> None:
                show(row, before + index, len(runnable))

            for row, outcome in measure(ids, arguments.quick, threads, progress).items():
                outcomes[row] = outcome if isinstance(outcome, dict) else f"broken: {outcome}"
            done += len(ids)

    console = results_console()
    console.print(f"qfast {qfast.__version__} on {backend}, threads: {threads}, {processor()}")
    if any(row.device == "cuda" for row in chosen):
        console.print(f"GPU: {torch.cuda.get_device_name()}")
    peers = dict.fromkeys(row.peer for row in runnable if row.peer and row.peer != "torch")
    versions = [f"{peer} {installed_version(peer) or ''}".strip() for peer in peers]
    console.print(", ".join([f"torch {torch.__version__}", *versions]))
    print_report(console, chosen, outcomes)
    # A missed target or a broken peer is a finding. A row of qfast's own that fails is a failure.
    return int(any(not row.peer and isinstance(outcomes[row.id], str) for row in chosen))


def _excuse(row: Row, quick: bool) -> str | None:
    """Why a row will not run."""
    if row.peer and not find_spec(row.peer):
        return "missing: not installed"
    if quick and row.peer in COMPILING_PEERS:
        return "skipped: it compiles at import, which --quick does not wait for"
    return None
