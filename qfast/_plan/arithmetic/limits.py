"""How many bits of an exact result a rounding looks at, and which formats need too many."""

from functools import lru_cache

from qref._formats import (
    STOCHASTIC_MODES,
    Float,
    Format,
    ListedFormat,
    Posit,
    check_unscaled,
    display_name,
)

from ..dtypes import FLOAT64, Dyadic
from ..extent import extent_of
from ..rounding import Options
from ..tables import widest_boundary

# A result is held as a float64 and 40 more bits, which reach 36 bits below this.
_FINEST_STEP = FLOAT64.quantum + 36
_HIGHEST_LISTED = FLOAT64.bias - 1  # so that no distance between two values overflows


def needed_bits(options: Options) -> int | None:
    """A result that is rounded to odd with this many bits then rounds as the exact one does."""
    fmt, stochastic = options.fmt, options.rounding in STOCHASTIC_MODES
    if isinstance(fmt, ListedFormat):
        return None if stochastic else widest_boundary(fmt) + 1
    if options.overflow in ("wrap", "ignore"):
        return None
    precision = extent_of(fmt).precision
    if stochastic and isinstance(fmt, Posit):
        precision = max(precision, 1 << fmt.es)  # its outer values are that many binades apart
    return precision + 2 + stochastic * options.random_bits


@lru_cache(maxsize=256)
def check_format(fmt: Format) -> None:
    extent, fault = extent_of(check_unscaled(fmt, "arithmetic")), None
    like_float64 = isinstance(fmt, Float) and fmt.subnormals is True and fmt.bias == FLOAT64.bias
    if min(extent.quantum, extent.smallest) < _FINEST_STEP and not like_float64:
        fault = (
            f"it has steps below 2^{_FINEST_STEP}. Only a float with float64's bias and subnormals "
            "may"
        )
    elif isinstance(fmt, ListedFormat):
        if max(Dyadic.of(point).scale for point in fmt._listing.points) >= _HIGHEST_LISTED:
            fault = f"its values reach 2^{_HIGHEST_LISTED}"
        elif widest_boundary(fmt) > FLOAT64.man_bits:
            fault = (
                f"a value, or a boundary between two, has over {FLOAT64.man_bits} significant "
                "bits. Round its values to float32, and give it thresholds if some are far apart"
            )
    if fault:
        raise ValueError(f"arithmetic cannot round to {display_name(fmt)}, because {fault}")
