"""The calls of `qfast.add` and its like. Their hard operands are those of `qfast vectors`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

import qfast
import qref
from qfast._plan.arithmetic.limits import check_format
from qref import Fixed, Format, ListedFormat
from qref._formats import ROUNDING_MODES, STOCHASTIC_MODES, display_name, overflow_rules
from qref._operations.arithmetic import takes_infinity_as_nar

from ..cases.direct import answered
from ..cases.inputs import generator_for
from ..cases.selection import Selection
from ..cases.suite import ARITY, Case, Inputs
from ..expected.intervals import Floats
from ..expected.reference import Integers, Reference, same_bits
from ..vectors.answers.exact import REACH, rounded_to_odd
from ..vectors.codes import values_of
from ..vectors.operation import Operation
from ..vectors.stimuli.operands import drawn, every_input

Cases = Iterator[tuple[Case, Floats]]

# At level 1 these get every operation and every mode. Each other format gets two drawn pairs.
_THOROUGH = tuple(map(qref.get_format, ("float16", "float32", "float64", "posit16", "takum8")))
_FEW_ROWS, _MANY_ROWS = 32, 256  # hard ones, at levels 1 and 2
_ENUMERATED_BITS = 16  # of all the operands together


class Operate(NamedTuple):
    """A task of level 2: one operation in one format."""

    fmt: Format
    op: str

    def __str__(self) -> str:
        return f"{self.op} in {display_name(self.fmt)}"


def operation_tasks(selection: Selection) -> list[Operate]:
    return [
        Operate(fmt, op) for fmt in filter(_is_served, selection.kernel_formats()) for op in ARITY
    ]


def brief_cases(fmt: Format, selection: Selection) -> Cases:
    if not _is_served(fmt):
        return
    random = generator_for(selection.seed, fmt, "arithmetic")
    ops, modes = (
        random.permutation(list(ARITY)).tolist(),
        random.permutation(ROUNDING_MODES).tolist(),
    )
    calls = list(zip([*ops, ops[0]], modes, strict=True))
    for op, rounding in calls if fmt in _THOROUGH else calls[:2]:
        yield from _hard_cases(fmt, op, rounding, _FEW_ROWS, selection)


def task_cases(task: Operate, selection: Selection) -> Cases:
    """Hard operands in every mode, and all operands where there are few enough."""
    for rounding in selection.modes():
        yield from _hard_cases(*task, rounding, _MANY_ROWS, selection)
    if task.fmt.bits * ARITY[task.op] <= _ENUMERATED_BITS and selection.overflow in (
        None,
        "standard",
    ):
        yield from _every_case(*task, selection)


def _is_served(fmt: Format) -> bool:
    try:
        check_format(fmt)
    except ValueError:
        return False
    return True


def _hard_cases(fmt: Format, op: str, rounding: str, count: int, selection: Selection) -> Cases:
    random = generator_for(selection.seed, fmt, op, rounding)
    overflow = "standard" if random.random() < 0.6 else str(random.choice(overflow_rules(fmt)))
    if not selection.covers(rounding, overflow):
        return
    # Operands that are wider than the format reach nearer to its boundaries.
    source = qref.get_format((fmt, "float32", "float64")[random.integers(3)])
    operation = Operation.of({"format": fmt, "op": op, "input": source})
    x = values_of(next(drawn(operation, count, random)), source)
    if overflow in ("wrap", "ignore"):  # which refuse a result that is far outside the range
        sizes = np.abs(getattr(qref, op)(*x.T, "float64", "toward_zero"))
        limit = fmt.smallest_subnormal * 2.0**52 if isinstance(fmt, Fixed) else 2.0**1023
        x = x[(sizes < limit) | ~np.isfinite(sizes)]
    if len(x):
        yield _answered(_case(op, x, fmt, rounding, overflow), random)


def _case(op: Any, x: Floats, fmt: Format, rounding: str, overflow: str = "standard") -> Case:
    """`x` has a row for each result. The operands are float32 if that holds them."""
    dtype = (
        torch.float32 if same_bits(x, x.astype(np.float32).astype(float)).all() else torch.float64
    )
    a, b, c, *_ = *torch.from_numpy(x.T.copy()).to(dtype), None, None
    assert a is not None
    return Case(a, fmt, rounding, overflow, dtype, via=op, b=b, c=c)


def _answered(case: Case, random: np.random.Generator) -> tuple[Case, Floats]:
    if case.rounding in STOCHASTIC_MODES:
        case = replace(case, random_bits=int(random.choice([3, 32])))
        noise = _last_draw_down(case) + random.integers(2, size=len(case.x))
        case = replace(case, noise=noise % (1 << case.random_bits))
    return answered(case)


def _last_draw_down(case: Case) -> Integers:
    """The kernels choose these inputs, and qref judges them. If the kernels have an element's
    threshold wrong, they are wrong on one side of it."""

    def result(noise: Integers) -> Floats:
        options = replace(case, noise=noise).options() | {"dtype": torch.float64}
        return getattr(qfast, case.via)(
            *case.operands(), case.fmt, case.rounding, **options
        ).numpy()

    noise = np.zeros(len(case.x), np.int64)
    down = result(noise)
    for bit in reversed(range(case.random_bits)):
        noise += same_bits(result(noise + (1 << bit)), down) << bit
    return noise


def _every_case(fmt: Format, op: str, selection: Selection) -> Cases:
    x = values_of(every_input(Operation.of({"format": fmt, "op": op})), fmt)
    if isinstance(fmt, ListedFormat):  # qref rounds each result itself, so two modes must do
        random = generator_for(selection.seed, fmt, op)
        for rounding in selection.roundings or ("nearest_even", random.choice(ROUNDING_MODES[1:])):
            case = _case(op, x, fmt, str(rounding))
            yield _answered(case, generator_for(selection.seed, fmt, op, case.rounding))
        return
    # Rounded to odd, a result keeps its side of each boundary of so narrow a format.
    reference = down = Reference(fmt, _to_odd(fmt, op, x, "to_odd"), far=False)
    if op in ("add", "sub", "fma"):  # for the sign of a zero
        down = Reference(fmt, _to_odd(fmt, op, x, "toward_negative"), far=False)
    whole, bits = _case(op, x, fmt, "to_odd"), 32 if ARITY[op] > 1 else 16
    for rounding in selection.modes():
        exact = down if rounding == "toward_negative" else reference
        inputs = Inputs(whole.x, exact, slice(None), selection.seed)
        for case, answers in inputs.cases(rounding, "standard", bits):
            yield replace(case, via=whole.via, b=whole.b, c=whole.c), answers


def _to_odd(fmt: Format, op: str, x: Floats, rounding: str) -> Floats:
    if takes_infinity_as_nar(fmt):
        x = np.where(np.isinf(x), np.nan, x)
    sizes = np.abs(x[np.isfinite(x) & (x != 0)])
    if op not in ("exp", "log", "tanh") and ((sizes > 1 / REACH) & (sizes < REACH)).all():
        return rounded_to_odd(op, x, rounding)[0]
    odd = getattr(qref, op)(*x.T, "float64", "to_odd")
    odd[odd == 0] = getattr(qref, op)(*x[odd == 0].T, "float64", rounding)
    return odd
