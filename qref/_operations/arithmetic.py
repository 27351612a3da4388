"""Operations with rational results: computed exactly, and rounded once.

Operands are taken as they are, and need not be values of the format. They are numbers, or arrays
that broadcast. Zeros, infinities and NaN follow IEEE 754, and an infinite result then follows
`overflow`. For a posit or a takum an infinite operand is NaR.
"""

from collections.abc import Callable, Iterable
from typing import Any, Unpack

from .._core.exact import NAN, Exact, exact, exact_sum, product, reciprocal
from .._formats import Format, ListedFormat, Posit
from .._rounding.flags import Flags, holds_signalling, of_operation
from .._rounding.modes import Draw
from .._rounding.request import Keywords, Request, unmasked


def add(
    a: Any, b: Any, fmt: Format | str, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """a + b, correctly rounded. The options are those of `quantize`."""
    request = Request(fmt, rounding, **options)
    return _rounded(request, lambda x, y: exact_sum([x, y], request.rounding), a, b)


def sub(
    a: Any, b: Any, fmt: Format | str, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """a - b, correctly rounded."""
    request = Request(fmt, rounding, **options)
    return _rounded(request, lambda x, y: exact_sum([x, -y], request.rounding), a, b)


def mul(
    a: Any, b: Any, fmt: Format | str, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """a * b, correctly rounded. Zero times infinity is NaN."""
    return _rounded(Request(fmt, rounding, **options), product, a, b)


def div(
    a: Any, b: Any, fmt: Format | str, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """a / b, correctly rounded. 0 / 0 is NaN, and any other number over 0 is infinite."""
    request = Request(fmt, rounding, **options)
    return _rounded(request, lambda x, y: product(x, reciprocal(y)), a, b)


def fma(
    a: Any,
    b: Any,
    c: Any,
    fmt: Format | str,
    rounding: str = "nearest_even",
    **options: Unpack[Keywords],
) -> Any:
    """a * b + c, with one rounding."""
    request = Request(fmt, rounding, **options)
    return _rounded(
        request, lambda x, y, z: exact_sum([product(x, y), z], request.rounding), a, b, c
    )


def dot(
    a: Any, b: Any, fmt: Format | str, rounding: str = "nearest_even", **options: Unpack[Keywords]
) -> Any:
    """The sum of a[i] * b[i] over two sequences of one length, with one rounding."""
    request = Request(fmt, rounding, **options)
    left, right = unmasked("a", a), unmasked("b", b)
    if left.ndim != 1 or left.shape != right.shape:
        raise ValueError(
            f"dot needs two sequences of one length, got shapes {left.shape} and {right.shape}"
        )
    xs, ys = (as_operands(map(exact, side.tolist()), request.fmt) for side in (left, right))
    total = exact_sum(list(map(product, xs, ys)), request.rounding)
    draw = next(iter(request.draws(())))
    value = request.round_and_store(total, draw)
    if not request.flags:
        return value
    raised = of_operation(total, xs + ys, list(zip(xs, ys, strict=True)))
    if holds_signalling(left).any() or holds_signalling(right).any():
        raised |= Flags.INVALID
    return value, raised | request.rounding_flags(total, draw)


def takes_infinity_as_nar(fmt: Format) -> bool:
    return isinstance(fmt, Posit) or (isinstance(fmt, ListedFormat) and fmt.infinity_gives_nan)


def as_operands(numbers: Iterable[Exact], fmt: Format) -> list[Exact]:
    nar = takes_infinity_as_nar(fmt)
    return [NAN if x.is_infinite and nar else x for x in numbers]


def _rounded(request: Request, operation: Callable[..., Exact], *operands: Any) -> Any:
    def element(draw: Draw, *numbers: Exact) -> Exact:
        return operation(*as_operands(numbers, request.fmt))

    return request.evaluate(element, operands, request.round_and_store, fused=len(operands) == 3)
