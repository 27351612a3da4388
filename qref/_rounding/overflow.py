"""Step 3 of rounding: what becomes of a rounded result that the format does not hold."""

from .._core.exact import NAN, Exact, finite
from .._formats import Fixed, Float, Posit, Tuned


def apply_overflow(result: Exact, fmt: Tuned, rounding: str, overflow: str) -> Exact:
    """`result` is infinite only if the input was."""
    if result.is_nan:
        return NAN
    if result.is_zero or _flushes(result, fmt):
        return Exact(result.negative and fmt.has_negative_zero)
    if not result.is_infinite and fmt._spans(result):
        return result
    if isinstance(fmt, Posit):
        return NAN  # only infinity is outside a posit's range once rounded

    nearer_end = fmt._ends[result.negative]
    if isinstance(fmt, Float) and result.negative and not fmt.signed:
        inward = rounding in ("toward_zero", "toward_positive") and not result.is_infinite
        stops = overflow.startswith("saturate") or (inward and _by_p3109(fmt, overflow))
        return nearer_end if stops else NAN

    infinite = Exact(result.negative, kind="infinite")
    match overflow:
        case "standard" | "nan":
            if not result.is_infinite and _stops_at_the_end(
                fmt, rounding, overflow, result.negative
            ):
                return nearer_end
            if fmt.has_infinity:
                return infinite
            return NAN if overflow == "nan" else nearer_end
        case "saturate":
            return nearer_end
        case "saturate_finite":
            return infinite if result.is_infinite and fmt.has_infinity else nearer_end
        case "wrap" if isinstance(fmt, Fixed):
            if result.is_infinite:
                return NAN
            period = fmt._magnitude(1 << fmt.width)
            return finite((result.value - fmt._lowest) % period + fmt._lowest)
        case "ignore":
            return result
    raise ValueError(f"overflow={overflow!r} does not apply to {fmt}")


def _flushes(result: Exact, fmt: Tuned) -> bool:
    after = isinstance(fmt, Float) and fmt.subnormals == "flush_after"
    return after and not result.is_infinite and result.magnitude < fmt.smallest_normal


def _stops_at_the_end(fmt: Float | Fixed, rounding: str, overflow: str, negative: bool) -> bool:
    """As in IEEE 754, a mode that rounds toward the inside of the range never leaves it."""
    if rounding == "to_odd":
        return not (_by_p3109(fmt, overflow) and fmt.signed)
    return rounding in ("toward_zero", "toward_positive" if negative else "toward_negative")


def _by_p3109(fmt: Float | Fixed, overflow: str) -> bool:
    return overflow == "standard" and isinstance(fmt, Float) and fmt._follows_p3109
