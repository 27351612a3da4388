"""The kinds of unscaled format that code must tell apart.

Such code matches on `family_of(fmt)` and ends in `assert_never`. A family that gets a kernel of its
own is added to `Tuned`, and mypy then lists every place that does not handle it yet.
"""

from .._core.format import Format, short_name
from .._core.listed import ListedFormat
from .._families.fixed import Fixed
from .._families.floating import Float
from .._families.posit import Posit

Tuned = Float | Fixed | Posit
Unscaled = Tuned | ListedFormat


def family_of(fmt: Format) -> Unscaled:
    if not isinstance(fmt, Unscaled):
        raise TypeError(
            f"{short_name(fmt)} is a {type(fmt).__name__}, and this takes a Float, a Fixed, a "
            "Posit or a ListedFormat"
        )
    return fmt
