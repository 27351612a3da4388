"""Berkeley SoftFloat, through softfloatpy: results and exception flags of IEEE 754's operations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import softfloatpy
from numpy.typing import NDArray
from softfloatpy import RoundingMode, TininessMode

import qref
from qref import Fixed, Float

from ..cases.inputs import Codes
from ..cases.selection import Selection
from ..cases.suite import Suite
from ..expected.results import Comparison
from .edge_operands import ARITY, conversion_rows, operation_rows, special_rows

_MODES = {
    "nearest_even": RoundingMode.NEAR_EVEN,
    "nearest_away": RoundingMode.NEAR_MAX_MAG,
    "toward_zero": RoundingMode.MIN_MAG,
    "toward_positive": RoundingMode.MAX,
    "toward_negative": RoundingMode.MIN,
}
_TININESS = {"after": TininessMode.AFTER_ROUNDING, "before": TininessMode.BEFORE_ROUNDING}


class _Type(NamedTuple):
    name: str
    prefix: str  # in the names of SoftFloat's functions
    fmt: Float | Fixed
    theirs: Any

    def numbers(self, codes: Codes) -> NDArray[Any]:
        """Operands for qref, in which a signalling NaN still signals."""
        if self.name == "bfloat16":
            return np.array([qref.decode(code, self.fmt) for code in codes.tolist()], object)
        return codes.astype(f"u{self.fmt.bits // 8}").view(self.name)


_TYPES = (
    _Type("float16", "f16", Float(5, 10), softfloatpy.Float16),
    _Type("float32", "f32", Float(8, 23), softfloatpy.Float32),
    _Type("float64", "f64", Float(11, 52), softfloatpy.Float64),
    _Type("bfloat16", "bf16", Float(8, 7), softfloatpy.BFloat16),
    _Type("int32", "i32", Fixed(32), softfloatpy.Int32),
    _Type("uint32", "ui32", Fixed(32, signed=False), softfloatpy.UInt32),
)


class _Function(NamedTuple):
    operation: str
    source: _Type
    target: _Type
    theirs: Callable[..., Any]


def comparisons(suite: Suite, selection: Selection) -> Iterator[Comparison]:
    modes = [rounding for rounding in _MODES if selection.covers(rounding, "standard")]
    for function in _functions(suite.fmt) if modes else ():
        operation, source, target, _ = function
        if operation == "quantize":
            hard = conversion_rows(source.fmt, target.fmt, suite.seed)
            special = hard[:0]
        else:
            assert isinstance(target.fmt, Float)
            hard = operation_rows(target.fmt, operation, suite.seed)
            special = special_rows(target.fmt, operation)
        for rounding, tininess in product(modes, _TININESS):
            # Among special operands, only the sign of a sum that cancels depends on the mode.
            whole = tininess == "after" and rounding in ("nearest_even", "toward_negative")
            rows = np.vstack([hard, special]) if whole else hard
            yield from _compare(function, rows, rounding, tininess)


def _functions(fmt: qref.Format) -> Iterator[_Function]:
    """Those of SoftFloat's that give a result in `fmt`."""
    for target in (each for each in _TYPES if each.fmt == fmt):
        for operation in ARITY:
            name = f"{target.prefix}_{operation.replace('fma', 'mul_add')}"
            if theirs := getattr(softfloatpy, name, None):
                yield _Function(operation, target, target, theirs)
        for source in _TYPES:
            if theirs := getattr(softfloatpy, f"{source.prefix}_to_{target.prefix}", None):
                yield _Function("quantize", source, target, theirs)


def _compare(
    function: _Function, rows: Codes, rounding: str, tininess: str
) -> Iterator[Comparison]:
    operation, source, target, _ = function
    operands = [source.numbers(column) for column in rows.T]
    # `quantize` would store its result in the operand's dtype, which may be narrower.
    stored = {"dtype": "float64"} if operation == "quantize" else {}
    results, flags = getattr(qref, operation)(
        *operands, target.fmt, rounding, flags=True, tininess=tininess, **stored
    )
    with _set_to(rounding, tininess):
        theirs, their_flags = np.array([_ask(function, row) for row in rows.tolist()]).T
    # IEEE 754 leaves open which integer an invalid conversion gives.
    defined = (flags & qref.Flags.INVALID == 0) | isinstance(target.fmt, Float)
    for what, expected, got, cases in (
        ("the result", results, theirs, defined),
        ("the flags", flags.astype(np.float64), their_flags, slice(None)),
    ):
        yield Comparison(
            target.fmt,
            tuple(operand[cases].astype(np.float64) for operand in operands),
            expected[cases],
            got[cases].copy(),
            operation,
            rounding,
            detail=f"{what}, from {source.name}, with tininess {tininess} rounding",
        )


@contextmanager
def _set_to(rounding: str, tininess: str) -> Iterator[None]:
    """SoftFloat's modes are global, and the program that runs this check may use them too."""
    before = softfloatpy.get_rounding_mode(), softfloatpy.get_tininess_mode()
    softfloatpy.set_rounding_mode(_MODES[rounding])
    softfloatpy.set_tininess_mode(_TININESS[tininess])
    try:
        yield
    finally:
        softfloatpy.set_rounding_mode(before[0])
        softfloatpy.set_tininess_mode(before[1])


def _ask(function: _Function, codes: list[int]) -> tuple[float, int]:
    source = function.source
    operands = [source.theirs.from_bytes(code.to_bytes(source.fmt.bits // 8)) for code in codes]
    softfloatpy.set_exception_flags(0)
    if isinstance(function.target.fmt, Fixed):
        result = function.theirs(*operands, softfloatpy.get_rounding_mode(), True)
        return float(result.to_int()), softfloatpy.get_exception_flags()
    result = function.theirs(*operands)
    flags = softfloatpy.get_exception_flags()  # before to_float, which can raise more
    return result.to_float(), flags
