"""The named formats."""

import re
from functools import cache

from .._core.format import Format
from .._families.fixed import Fixed
from .._families.floating import Float
from .._families.posit import Posit
from .._families.table import Table
from .scaled import Scaled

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

# NormalFloat4, from QLoRA (Dettmers, Pagnoni, Holtzman and Zettlemoyer, 2023).
_NF4 = Table(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ]
)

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
    "nf4": _NF4,
}

# Element, block, scale and rule.
_SCALED: dict[str, tuple[Format, int, str, str]] = {
    "mxfp8": (_OCP["e4m3"], 32, "e8m0", "floor"),
    "mxfp8_e4m3": (_OCP["e4m3"], 32, "e8m0", "floor"),
    "mxfp8_e5m2": (_OCP["e5m2"], 32, "e8m0", "floor"),
    "mxfp6_e2m3": (_OCP["e2m3"], 32, "e8m0", "floor"),
    "mxfp6_e3m2": (_OCP["e3m2"], 32, "e8m0", "floor"),
    "mxfp4": (_OCP["e2m1"], 32, "e8m0", "floor"),
    "mxint8": (Fixed(8, 6), 32, "e8m0", "floor"),
    "nvfp4": (_OCP["e2m1"], 16, "e4m3", "two_level"),
    "nvfp4_torchao": (_OCP["e2m1"], 16, "e4m3", "two_level_torchao"),
}

# binary<width>p<precision><signed or unsigned><extended or finite>
_P3109 = re.compile(r"binary([1-9][0-9]?)p([1-9][0-9]?)([su])([ef])")


def format_names() -> list[str]:
    """The names that `get_format` knows, with the 8-bit signed, extended ones of P3109's family."""
    return [*_NAMED, *(f"binary8p{precision}se" for precision in range(1, 8)), *_SCALED]


def named_format(name: str) -> Format | None:
    if match := _P3109.fullmatch(name):
        width, precision, signed = int(match[1]), int(match[2]), match[3] == "s"
        specials = "p3109" if match[4] == "e" else "fnuz"
        return Float(
            width - signed - (precision - 1), precision - 1, specials=specials, signed=signed
        )
    if name in _SCALED:
        element, block, scale, rule = _SCALED[name]
        return Scaled(element, block, scale=scale, rule=rule)
    return _NAMED.get(name)


@cache
def _names_by_format() -> dict[Format | None, str]:
    """The shortest name of each."""
    return {named_format(name): name for name in sorted(format_names(), key=len, reverse=True)}


def display_name(fmt: Format) -> str:
    """For tables and plots: its name, if it has one."""
    return _names_by_format().get(fmt) or short_name(fmt)


def short_name(fmt: Format) -> str:
    """For messages, since a table's text can be very long."""
    text = str(fmt)
    return text if len(text) <= 120 else f"{text[:60]}...{text[-50:]}"
