"""Runs a subject on its cases, and explains what it got wrong."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
import torch

from qref import Scaled
from qref._formats import STOCHASTIC_MODES, display_name

from ..cases.suite import Case
from ..expected.reference import same_bits
from ..expected.results import Mismatch, Tally
from ..expected.steps import LONGEST_BLOCK
from .cases import questions
from .closest_match import closest_settings
from .grading import NO_TENSOR_SCALE, Grade, Mask, Question, grade
from .hosts.calling import Function, split_spec
from .hosts.library import is_library
from .hosts.process import SubjectProcess
from .hosts.thread import SubjectThread
from .kinds import sort_mismatches
from .reading import read
from .setting import Setting, Trial
from .subject import Results, Subject, SubjectError, check_device
from .terms import Terms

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
def hosting(
    subject: str | Function, target: Setting, terms: Terms, device: str, timeout: float
) -> Iterator[Host]:
    """Starts what runs the subject: a process for one named by text, a thread for a function."""
    timeout = checked_timeout(timeout)
    if not (isinstance(subject, str) or callable(subject)):
        raise TypeError(f"a subject is a function or 'module:function', got {subject!r}")
    is_c = isinstance(subject, str) and is_library(split_spec(subject)[0])
    if is_c:
        _check_c_signature(target, terms)
    check_device(device)
    if (is_c or terms.array == "numpy") and torch.device(device).type != "cpu":
        raise ValueError(f"only a torch tensor can be put on {device}. Leave out the device")
    host = (
        SubjectProcess(subject, terms, device, timeout)
        if isinstance(subject, str)
        else SubjectThread(subject, terms, device, timeout)
    )
    with closing(host):
        yield host


def checked_timeout(timeout: float) -> float:
    if not isinstance(timeout, Real) or not 0 < timeout <= math.inf:
        raise ValueError(f"the timeout must be a positive number of seconds, got {timeout!r}")
    return min(timeout, _LONGEST_TIMEOUT)


def _check_c_signature(target: Setting, terms: Terms) -> None:
    fmt = target.fmt
    block = fmt.block if isinstance(fmt, Scaled) else 1
    is_flat = block == "tensor" or (isinstance(block, int) and block <= LONGEST_BLOCK)
    for lacks, what in (
        (terms.returns != "values", f"returns values, not {terms.returns}"),
        (terms.array != "torch", "takes no NumPy array"),
        (target.rounding in STOCHASTIC_MODES, f"takes no noise for {target.rounding}"),
        (not is_flat, f"is not told the shape that the blocks of {display_name(fmt)} need"),
    ):
        if lacks:
            raise ValueError(
                f"a C subject is void symbol(const float *x, float *y, size_t n), which {what}. "
                "Call the library from a Python function, and judge that"
            )


def as_subject(host: Host, terms: Terms, device: str, note: str = "") -> Subject:
    def answer(case: Case) -> Results:
        return read(host(case.x, case.options()["noise"]), case.fmt, tuple(case.x.shape), terms)

    return Subject(host.name, answer, note, device, "subject", terms)


def judge(
    subject: Subject, target: Setting, bits: int, seed: int, suspects: Sequence[Mismatch] = ()
) -> tuple[Tally, Diagnosis]:
    """Runs level 1's cases, and the `suspects`: inputs that level 3 found to be wrong."""
    tally, terms = Tally("subject", subject.name, device=subject.device), subject.terms

    def ask(question: Question) -> Grade | None:
        try:
            results = subject.results(question.case, question.undefined.shape)
        except SubjectError as error:
            tally.record_error(str(error))
            return None
        # The next call may overwrite what this one returned.
        return grade(question, results.rows(np.arange(len(results.numbers))), terms)

    with np.errstate(all="ignore"):
        grades = list(filter(None, map(ask, questions(target, terms, bits, seed, suspects))))
        if not grades:
            return tally, Diagnosis()
        if "direction" in terms.ignore:
            _excuse_only_direction(grades, target, terms)
        cell = tally.cell(target.fmt, target.rounding)
        for each in grades:
            cell.cases += each.wrong.size
            each.record(tally)
            is_missing = each.results.scales is not None and each.results.tensor_scale is None
            if is_missing and each.question.answers.tensor_scale is not None:
                tally.leave_unchecked(cell, NO_TENSOR_SCALE, 1)
        if not cell.mismatches:
            return tally, Diagnosis()
        diagnosis, cell.first = _diagnose(Trial(grades, target, terms), terms)
        again = ask(grades[0].question)
        diagnosis.repeatable = again is None or bool(same_bits(again.got, grades[0].got).all())
    return tally, diagnosis


def _excuse_only_direction(grades: list[Grade], target: Setting, terms: Terms) -> None:
    """Other faults give the wrong neighbour too, and only the results around it tell them apart."""
    trial = Trial(grades, target, terms)
    kinds = sort_mismatches(trial, target, target)
    for kind in {"ties", "rounded twice", "subnormals"} & kinds.keys() - set(terms.ignore):
        for each, mask in zip(grades, np.split(kinds[kind], trial.starts[1:-1]), strict=True):
            if (excused := each.unchecked.get("direction")) is not None:
                each.wrong[excused & mask.reshape(excused.shape)] = True
                excused &= ~each.wrong


def _diagnose(trial: Trial, terms: Terms) -> tuple[Diagnosis, list[Mismatch]]:
    target = trial.target
    settings, distance = closest_settings(trial, target)
    best = settings[0]
    kinds = _among(sort_mismatches(trial, target, best, terms.ignore), trial.wrong)
    diagnosis = Diagnosis({kind: int(mask.sum()) for kind, mask in kinds.items()})
    # The target itself can be the closest, if wrong codes or scales stand for the right values.
    if best != target and not distance:
        diagnosis.matches = list(map(str, settings))
    elif best != target and distance <= np.count_nonzero(trial.differs & trial.checked) * 0.9:
        rest = sort_mismatches(trial, best, best)
        diagnosis.closest = str(best)
        diagnosis.closest_kinds = {kind: int(mask.sum()) for kind, mask in rest.items()}
    # Each kind's example is the input nearest to 1 in magnitude, which is the easiest to read.
    oddness = np.nan_to_num(np.abs(np.log2(np.abs(trial.x))), nan=1e4, posinf=1e4)
    examples = [
        trial.mismatch(int(np.where(mask, oddness, np.inf).argmin()), kind)
        for kind, mask in kinds.items()
    ]
    return diagnosis, examples


def _among(kinds: dict[str, Mask], wrong: Mask) -> dict[str, Mask]:
    return {kind: mask & wrong for kind, mask in kinds.items() if (mask & wrong).any()}
