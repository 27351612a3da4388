"""Judging a quantizer from Python."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qfast._cli.reports.documents import escaped
from qref._formats import check_random_bits

from .cases.selection import checked_selection
from .reports.report import paragraphs, verdict
from .runner.run import SubjectRun, check_subject_selection
from .subjects.judge import hosting


@dataclass(frozen=True)
class Verdict:
    """What `check` found. It is true if the subject passed, and prints as a report."""

    passed: bool
    cases: int
    mismatches: int
    kinds: dict[str, int]  # the mismatches of level 1's cases, by kind
    matches: list[str]  # if it failed, other settings that it matches in every case
    closest: str | None  # if it matches none, the one that it differs from least
    errors: list[str]  # why some calls got no answer
    report: str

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
) -> Verdict:
    """Compare a quantizer with qref, bit for bit.

    Args:
        subject: takes a float32 tensor and returns a tensor of its shape. For a stochastic mode it
            also takes an int64 tensor of each element's R, of `random_bits` bits. A function runs
            in this process. "module:function" runs in another, so that even a crash is reported.
        level: 1 for the format's own boundary cases, or 3 for every float32 input as well.
        device: where the subject's inputs are put.
        timeout: the seconds that one call may take.

    Raises:
        ValueError, TypeError: for a bad argument, or a subject that cannot be imported.
    """
    selection = checked_selection([fmt], [rounding], overflow, seed, level)
    check_subject_selection(selection)
    bits = check_random_bits(random_bits)
    with hosting(subject, str(device), timeout) as host:
        run = SubjectRun(selection, host, str(device), bits)
        run.finish(lambda *_: None, journal=None)
    document = escaped(run.document())
    found = document["diagnosis"]
    errors = dict.fromkeys(error for entry in document["checks"] for error in entry["errors"])
    return Verdict(
        **{name: document[name] for name in ("passed", "cases", "mismatches")},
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
