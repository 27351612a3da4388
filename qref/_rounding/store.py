"""Step 4 of rounding: the result is stored in an output dtype, which may not hold it."""

from .._core.exact import Exact, compare
from .._formats import Float, Format
from .modes import Draw, round_unbounded

STORAGE = {
    "float16": Float(5, 10),
    "bfloat16": Float(8, 7),
    "float32": Float(8, 23),
    "float64": Float(11, 52),
}


def store(result: Exact, fmt: Format, overflow: str, dtype: str) -> Exact:
    """Round to nearest even, but never past the format's limit, and never to infinity."""
    if result.kind != "finite" or result.is_zero:
        return result
    storage = STORAGE[dtype]
    limit, end = storage._highest, fmt._ends[result.negative].magnitude
    if overflow != "ignore" and compare(end, limit) < 0:
        limit = end
    held = storage._plainly_holds(result)
    nearest = result if held else round_unbounded(result, storage, "nearest_even", Draw())
    if compare(nearest.magnitude, limit) <= 0:
        return nearest
    return round_unbounded(Exact(result.negative, limit), storage, "toward_zero", Draw())
