"""`qfast conformance`."""

import time
from argparse import Namespace

import torch

import qfast
from qfast._backends import CPU, check_backend, choose
from qfast._terminal import UsageError, checking_usage, progress_bar, results_console
from qref._formats import OVERFLOW_RULES, check_choice, check_overflow, check_rounding, check_seed

from .oracles import ORACLES, Oracle
from .report import print_report
from .run import run
from .selection import Selection
from .subjects import Subject, backend_subject
from .workers import default_workers


def main(arguments: Namespace) -> int:
    with checking_usage():
        selection = _selection(arguments)
        backends, oracles = _participants(arguments)
        subjects = [_subject(name, arguments.device) for name in backends]
    start = time.perf_counter()
    with progress_bar() as show:
        tallies = run(
            selection,
            subjects,
            oracles,
            lambda fmt, done, total: show(str(fmt), done, total),
            default_workers(),
        )
    if not any(tally.cases for tally in tallies):
        reasons = [tally.unavailable for tally in tallies if tally.unavailable]
        raise UsageError(
            f"nothing was checked: {'; '.join(reasons) or 'no check fits these options'}"
        )
    print_report(results_console(), tallies, selection.seed, time.perf_counter() - start)
    return int(any(tally.failed for tally in tallies))


def _selection(arguments: Namespace) -> Selection:
    formats = tuple(map(qfast.get_format, arguments.format))
    if arguments.overflow is not None:
        check_choice("overflow rule", arguments.overflow, OVERFLOW_RULES)
        for fmt in formats:
            check_overflow(arguments.overflow, fmt)
    check_seed(arguments.seed, 0)
    roundings = tuple(dict.fromkeys(map(check_rounding, arguments.rounding)))
    return Selection(formats, roundings, arguments.overflow, arguments.seed)


def _participants(arguments: Namespace) -> tuple[list[str], list[Oracle]]:
    """Everything, unless a backend or an oracle is named. Then only what is named."""
    choose(CPU)  # says so if QFAST_BACKEND is wrong
    if not arguments.backend and not arguments.oracle:
        return qfast.backends(), list(ORACLES)
    for name in arguments.oracle:
        check_choice("oracle", name, [oracle.name for oracle in ORACLES])
    backends = list(dict.fromkeys(map(check_backend, arguments.backend)))
    return backends, [oracle for oracle in ORACLES if oracle.name in arguments.oracle]


def _subject(backend: str, device: str | None) -> Subject:
    """A device is for the backends that can serve it."""
    if device is None:
        return backend_subject(backend)
    try:
        torch.ones(1, device=device).cpu()
    except Exception as error:  # each kind of device has an error of its own
        raise ValueError(f"--device {device} is not usable: {str(error).splitlines()[0]}") from None
    serves = backend == "portable" or backend == torch.device(device).type == "cuda"
    return backend_subject(backend, device if serves else None)
