"""Judging a quantizer from Python."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from qfast._cli.reports.documents import escaped
from qref._formats import check_random_bits

from .cases.selection import checked_selection
from .reports.report import paragraphs, verdict
from .runner.run import SubjectRun, subject_target
from .subjects.judge import hosting
from .subjects.terms import checked_terms


@dataclass(frozen=True, eq=False)
class Difference:
    """`subject(a, b, c)[row, column]` is `got`, and qref's result is `expected`."""

    a: Tensor
    b: Tensor
    c: Tensor
    row: int
    column: int
    expected: float
    got: float


@dataclass(frozen=True)
class Verdict:
    """What a check found. It is true if the subject passed, and prints as a report."""

    passed: bool
    cases: int  # the results that were checked
    mismatches: int
    kinds: dict[str, int]  # the mismatches of level 1's cases, by kind
    matches: list[str]  # if it failed, other settings that it matches in every case
    closest: str | None  # if it matches none, the one that it differs from least
    errors: list[str]  # why some calls got no answer
    report: str
    unchecked: int = 0  # the inputs with no defined result, and the mismatches that were ignored
    largest_ulp: int | None = None  # the largest error in steps of the format, if `ulp` was given
    shortest: Difference | None = None  # for a matrix product, the shortest sum that differs

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        return self.report


def check(
    subject: Callable[..., Any] | str,
    fmt: Any,
    rounding: str = "nearest_even",
    *,
    overflow: str = "standard",
    random_bits: int = 32,
    level: int = 1,
    seed: int = 0,
    device: str = "cpu",
    timeout: float = 30.0,
    input: str = "float32",
    returns: str = "values",
    array: str = "torch",
    ignore: Iterable[str] = (),
    ulp: int = 0,
) -> Verdict:
    """Compare a quantizer with qref, bit for bit.

    Args:
        subject: takes a tensor and returns one of its shape. For a stochastic mode it also takes
            an int64 tensor of each element's R, of `random_bits` bits. A function runs in this
            process. "module:function" and "library.so:symbol" run in another, so that even a
            crash is reported.
        level: 1 for the format's own boundary cases, or 3 for every input as well. For an MX
            format, that is every pair of a bfloat16 amax and an element no larger.
        device: where the subject's inputs are put.
        timeout: the seconds that one call may take.
        input: the dtype that it is given: "float32", "bfloat16" or "float16".
        returns: "values", "codes", or for a scaled format "codes,scales". A tensor scale or the
            zero points come third.
        array: "torch" or "numpy", for what it is given.
        ignore: kinds of mismatch, such as "NaN", that count as not checked.
        ulp: how many steps of the format a result may be from qref's.

    Raises:
        ValueError, TypeError: for a bad argument, or a subject that cannot be imported.
    """
    selection = checked_selection([fmt], [rounding], overflow, seed, level)
    target = subject_target(selection)
    terms = checked_terms(target.fmt, target.rounding, input, returns, array, ignore, ulp)
    bits = check_random_bits(random_bits)
    with hosting(subject, target, terms, str(device), timeout) as host:
        run = SubjectRun(selection, host, terms, str(device), bits)
        run.finish(lambda *_: None, journal=None)
    document = escaped(run.document())
    found = document["diagnosis"]
    errors = dict.fromkeys(error for entry in document["checks"] for error in entry["errors"])
    return Verdict(
        **{
            name: document[name]
            for name in ("passed", "cases", "mismatches", "unchecked", "largest_ulp")
        },
        **{name: found[name] for name in ("kinds", "matches", "closest")},
        errors=list(errors),
        report="\n\n".join([verdict(document), *paragraphs(document)]),
    )


def assert_conforms(
    subject: Callable[..., Any] | str, fmt: Any, rounding: str = "nearest_even", **options: Any
) -> None:
    """`check`, for a test: a subject that fails raises `AssertionError` with the report."""
    __tracebackhide__ = True
    if not (found := check(subject, fmt, rounding, **options)):
        raise AssertionError(found.report)
