"""Runs a subject on its cases, and explains what it got wrong."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
from torch import Tensor

from ..cases.suite import Case
from ..expected.reference import same_bits
from ..expected.results import Comparison, Mismatch, Tally
from .calling import Function
from .cases import subject_cases
from .closest_match import closest_settings
from .kinds import sort_mismatches
from .process import SubjectProcess
from .setting import Setting, Trial
from .subject import Subject, SubjectError, check_device
from .thread import SubjectThread

Host = SubjectProcess | SubjectThread

_LONGEST_TIMEOUT = 1e6


@dataclass
class Diagnosis:
    kinds: dict[str, int] = field(default_factory=dict)
    matches: list[str] = field(default_factory=list)  # settings that it equals in every case
    closest: str | None = None  # failing that, a setting that fits it better than the target does
    closest_kinds: dict[str, int] = field(default_factory=dict)
    repeatable: bool = True


@contextmanager
def hosting(subject: str | Function, device: str, timeout: float) -> Iterator[Host]:
    """Starts what runs the subject: a process for "module:function", a thread for a function."""
    if not isinstance(timeout, Real) or not 0 < timeout <= math.inf:
        raise ValueError(f"the timeout must be a positive number of seconds, got {timeout!r}")
    if not (isinstance(subject, str) or callable(subject)):
        raise TypeError(f"a subject is a function or 'module:function', got {subject!r}")
    check_device(device)
    timeout = min(timeout, _LONGEST_TIMEOUT)
    host = (
        SubjectProcess(subject, device, timeout)
        if isinstance(subject, str)
        else SubjectThread(subject, device, timeout)
    )
    with closing(host):
        yield host


def as_subject(host: Host, device: str, note: str = "") -> Subject:
    def answer(case: Case) -> Tensor:
        return host(case.x, case.options()["noise"])

    return Subject(host.name, answer, note, device, "subject")


def judge(
    subject: Subject, target: Setting, bits: int, seed: int, suspects: Sequence[float] = ()
) -> tuple[Tally, Diagnosis]:
    """Runs level 1's cases, and the `suspects`: inputs that level 3 found to be wrong."""
    tally, calls = Tally("subject", subject.name, device=subject.device), []

    def ask(case: Case) -> np.typing.NDArray[np.float64] | None:
        try:
            answer = subject.answer(case)
        except SubjectError as error:
            tally.record_error(str(error))
            return None
        assert answer is not None
        return answer.numpy().astype(np.float64)

    with np.errstate(all="ignore"):
        for case, expected in subject_cases(target, bits, seed, suspects):
            if (got := ask(case)) is not None:
                calls.append((case, expected, got))
        if not calls:
            return tally, Diagnosis()
        trial, cell = Trial(calls), tally.cell(target.fmt, target.rounding)
        cell.cases = len(trial.x)
        cell.mismatches = int(np.count_nonzero(~same_bits(trial.expected, trial.got)))
        if not cell.mismatches:
            return tally, Diagnosis()
        diagnosis, cell.first = _diagnose(trial, target, bits)
        again = ask(calls[0][0])
        diagnosis.repeatable = again is None or bool(same_bits(again, calls[0][2]).all())
    return tally, diagnosis


def _diagnose(trial: Trial, target: Setting, bits: int) -> tuple[Diagnosis, list[Mismatch]]:
    settings, distance = closest_settings(trial, target)
    best = settings[0]
    kinds = sort_mismatches(trial, target, trial.expected, best)
    diagnosis = Diagnosis({kind: int(mask.sum()) for kind, mask in kinds.items()})
    if not distance:
        diagnosis.matches = list(map(str, settings))
    elif distance <= sum(diagnosis.kinds.values()) * 0.9:
        rest = sort_mismatches(trial, best, trial.answers(best), best)
        diagnosis.closest = str(best)
        diagnosis.closest_kinds = {kind: int(mask.sum()) for kind, mask in rest.items()}
    detail = "" if trial.noise is None else f"random_bits={bits}"
    comparison = Comparison(
        target.fmt,
        (trial.x,),
        trial.expected,
        trial.got,
        "quantize",
        *target[1:3],
        detail,
        trial.noise,
    )
    # Each kind's example is the input nearest to 1 in magnitude, which is the easiest to read.
    oddness = np.nan_to_num(np.abs(np.log2(np.abs(trial.x))), nan=1e4, posinf=1e4)
    examples = [
        Mismatch.at(comparison, int(np.where(mask, oddness, np.inf).argmin()), kind)
        for kind, mask in kinds.items()
    ]
    return diagnosis, examples
