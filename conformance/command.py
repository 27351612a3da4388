"""`qfast conformance`."""

import re
import signal
import threading
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager

import torch

import qfast
from qfast._backends.choice import CPU, check_backend, choose
from qfast._cli.files import check_outputs
from qfast._cli.reports.documents import escaped, write
from qfast._cli.terminal import UsageError, checking_usage, note, progress_bar, results_console
from qref._formats import check_choice, check_random_bits

from .cases.selection import Selection, checked_selection
from .oracles import ORACLES, Oracle
from .reports.page import page
from .reports.report import errors, print_report
from .runner.journal import Journal
from .runner.run import Run, SubjectRun, subject_target
from .subjects.judge import hosting
from .subjects.subject import Subject, backend_subject, check_device
from .subjects.terms import checked_terms

_TIMEOUT_SECONDS = 30.0
_TERMS = ("input", "returns", "array", "ignore", "ulp")


def main(arguments: Namespace) -> int:
    check_outputs(json=arguments.json, html=arguments.html)
    stopped: BaseException | None = None  # raised once the work so far has been reported
    with _termination_interrupts(), ExitStack() as stack:
        with checking_usage():
            run = (
                _subject_run(arguments, stack) if arguments.subject is not None else _run(arguments)
            )
        journal = Journal(run.identity()) if arguments.level > 1 else None
        if journal and arguments.restart:
            journal.discard()
        try:
            with progress_bar() as show:
                run.finish(show, journal)
        except KeyboardInterrupt as interruption:
            stopped = interruption
            if journal and journal.writable:
                note("the same command will go on from here")
        except BrokenProcessPool:
            resumes = ". The same command will go on from here" * bool(journal and journal.writable)
            stopped = UsageError(
                f"a worker process crashed or was killed, perhaps for lack of memory{resumes}"
            )
    document = run.document()
    if run.complete and not (document["cases"] or errors(document)):
        if document["shard"][1] > 1:  # merging needs each shard's report, even an empty one
            write(document, arguments, page)
        reasons = [tally.unavailable for tally in run.tallies() if tally.unavailable]
        raise UsageError(
            f"nothing was checked: {'; '.join(reasons) or 'no check fits these options'}"
        )
    try:
        print_report(results_console(), escaped(document))
    finally:
        write(document, arguments, page)
    if stopped:
        raise stopped
    return int(not document["passed"])


@contextmanager
def _termination_interrupts() -> Iterator[None]:
    """Treats SIGTERM as Ctrl-C, so that a run which a job scheduler stops still has a report."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


def _selection(arguments: Namespace, default_modes: tuple[str, ...] = ()) -> Selection:
    shard = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", arguments.shard)
    if not (shard and 1 <= int(shard[1]) <= int(shard[2])):
        raise ValueError(f"--shard is i/n with i from 1 to n, as in 2/8, got {arguments.shard!r}")
    modes = arguments.rounding or default_modes
    options = (arguments.overflow, arguments.seed, arguments.level, (int(shard[1]), int(shard[2])))
    return checked_selection(arguments.format, modes, *options)


def _run(arguments: Namespace) -> Run:
    for name in ("timeout", "random_bits", *_TERMS):
        if getattr(arguments, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} is for a --subject")
    selection = _selection(arguments)
    backends, oracles = _participants(arguments)
    return Run(selection, [_subject(name, arguments.device) for name in backends], oracles)


def _subject_run(arguments: Namespace, stack: ExitStack) -> Run:
    if arguments.backend or arguments.oracle:
        raise ValueError("a --subject is judged alone, with no --backend or --oracle")
    selection = _selection(arguments, ("nearest_even",))
    target = subject_target(selection)
    given = {name: value for name in _TERMS if (value := getattr(arguments, name)) is not None}
    given["ignore"] = [kind.strip() for text in given.get("ignore", ()) for kind in text.split(",")]
    terms = checked_terms(target.fmt, target.rounding, **given)
    bits = check_random_bits(32 if arguments.random_bits is None else arguments.random_bits)
    timeout = _TIMEOUT_SECONDS if arguments.timeout is None else arguments.timeout
    device = arguments.device or "cpu"
    host = stack.enter_context(hosting(arguments.subject, target, terms, device, timeout))
    return SubjectRun(selection, host, terms, device, bits)


def _participants(arguments: Namespace) -> tuple[list[str], list[Oracle]]:
    """The backends and oracles that the flags name, or all of them if the flags name none.

    Level 3 is slow, so by default it takes only the default backend of each device.
    """
    default, _ = choose(CPU)  # raises if QFAST_BACKEND is wrong
    if arguments.level == 3 and arguments.oracle:
        raise ValueError("level 3 checks backends or a subject, and takes no --oracle")
    if arguments.level == 3 and not arguments.backend:
        return [name for name in qfast.backends() if name in ("cuda", default)], []
    if not arguments.backend and not arguments.oracle:
        return qfast.backends(), list(ORACLES)
    for name in arguments.oracle:
        check_choice("oracle", name, [oracle.name for oracle in ORACLES])
    backends = list(dict.fromkeys(map(check_backend, arguments.backend)))
    return backends, [oracle for oracle in ORACLES if oracle.name in arguments.oracle]


def _subject(backend: str, device: str | None) -> Subject:
    """`--device` applies only to a backend that can run there. The others keep their own."""
    if device is None:
        return backend_subject(backend)
    check_device(device)
    serves = backend == "portable" or backend == torch.device(device).type == "cuda"
    return backend_subject(backend, device if serves else None)
