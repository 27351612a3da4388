"""The named formats."""

import re

from .base import Format
from .fixed import Fixed
from .floating import Float
from .posit import Posit

_OCP: dict[str, Format] = {
    "e4m3": Float(4, 3, specials="fn"),
    "e5m2": Float(5, 2),
    "e3m2": Float(3, 2, specials="none"),
    "e2m3": Float(2, 3, specials="none"),
    "e2m1": Float(2, 1, specials="none"),
    "e8m0": Float(8, 0, specials="fn", signed=False, zero=False),
}

_ML_DTYPES: dict[str, Format] = {
    "float8_e4m3fn": _OCP["e4m3"],
    "float8_e5m2": _OCP["e5m2"],
    "float6_e3m2fn": _OCP["e3m2"],
    "float6_e2m3fn": _OCP["e2m3"],
    "float4_e2m1fn": _OCP["e2m1"],
    "float8_e8m0fnu": _OCP["e8m0"],
    "float8_e3m4": Float(3, 4),
    "float8_e4m3": Float(4, 3),
    "float8_e4m3fnuz": Float(4, 3, specials="fnuz"),
    "float8_e4m3b11fnuz": Float(4, 3, bias=11, specials="fnuz"),
    "float8_e5m2fnuz": Float(5, 2, specials="fnuz"),
    "float8_e5m3fnu": Float(5, 3, specials="fn", signed=False),
}

_INTEGER_WIDTHS = (1, 2, 3, 4, 5, 6, 7, 8, 16, 32)

_NAMED: dict[str, Format] = {
    "float64": Float(11, 52),
    "float32": Float(8, 23),
    "tf32": Float(8, 10),
    "float16": Float(5, 10),
    "bfloat16": Float(8, 7),
    **_OCP,
    **_ML_DTYPES,
    **{f"int{width}": Fixed(width) for width in _INTEGER_WIDTHS},
    **{f"uint{width}": Fixed(width, signed=False) for width in _INTEGER_WIDTHS},
    **{f"posit{width}": Posit(width) for width in (8, 16, 32)},
}

# binary<width>p<precision><signed or unsigned><extended or finite>
_P3109 = re.compile(r"binary([1-9][0-9]?)p([1-9][0-9]?)([su])([ef])")


def format_names() -> list[str]:
    """The names that `get_format` knows, with the 8-bit signed, extended ones of P3109's family."""
    return [*_NAMED, *(f"binary8p{precision}se" for precision in range(1, 8))]


def named_format(name: str) -> Format | None:
    if match := _P3109.fullmatch(name):
        width, precision, signed = int(match[1]), int(match[2]), match[3] == "s"
        specials = "p3109" if match[4] == "e" else "fnuz"
        return Float(
            width - signed - (precision - 1), precision - 1, specials=specials, signed=signed
        )
    return _NAMED.get(name)
