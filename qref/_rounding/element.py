"""One rounding to an unscaled format, with or without a given scale."""

from .._core.exact import Exact, finite
from .._formats import Fixed, Format, ListedFormat, family_of
from .listed import round_listed
from .modes import Draw, round_unbounded
from .overflow import apply_overflow
from .precision import Precision
from .store import store


def round_element(x: Exact, fmt: Format, rounding: str, overflow: str, draw: Draw) -> Exact:
    family = family_of(fmt)
    if isinstance(family, ListedFormat):
        return round_listed(x, family, rounding, overflow, draw)
    return apply_overflow(round_unbounded(x, family, rounding, draw), family, rounding, overflow)


def round_affine(
    x: Exact,
    scale: Exact,
    zero_point: Exact | None,
    fmt: Format,
    rounding: str,
    overflow: str,
    draw: Draw,
    precision: Precision,
) -> tuple[Exact, Exact]:
    """q = round(x / scale) + zero_point, then overflow. Returns q, and (q - zero_point) scale."""
    scale = precision.number(scale)
    if scale.kind != "finite" or scale.value <= 0:
        raise ValueError(
            f"scale must be positive and finite in {precision.dtype}, got {float(scale)}"
        )
    quotient = precision.div(x, scale)
    if zero_point is None:
        q = round_element(quotient, fmt, rounding, overflow, draw)
        return q, precision.mul(store(q, fmt, overflow, precision.dtype), scale)

    assert isinstance(fmt, Fixed)
    nearest = round_element(zero_point, fmt, "nearest_even", "saturate", Draw())
    if zero_point.kind != "finite" or zero_point.value != nearest.value:
        raise ValueError(f"zero_point must be a value of {fmt}, got {float(zero_point)}")
    q = round_unbounded(quotient, fmt, rounding, draw)
    q = apply_overflow(_plus(q, zero_point), fmt, rounding, overflow)
    return q, precision.mul(precision.number(_plus(q, -zero_point)), scale)


def _plus(x: Exact, offset: Exact) -> Exact:
    return finite(x.value + offset.value) if x.kind == "finite" else x
