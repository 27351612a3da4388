"""The names that specifications and other libraries give to formats, and those that users add."""

import re
from functools import partial

from .._core.format import Format, short_name
from .._core.names import add_name, add_pattern, format_names, name_of, named_format
from .._core.text import get_format
from .._families.fixed import Fixed
from .._families.floating import Float
from .._families.posit import Posit
from .._families.table import Table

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

_CATALOGUE: dict[str, Format | str] = {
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
    **{f"binary8p{p}se": Float(8 - p, p - 1, specials="p3109") for p in range(1, 8)},
    "mxfp8": "scaled(e4m3,32)",
    "mxfp8_e4m3": "scaled(e4m3,32)",
    "mxfp8_e5m2": "scaled(e5m2,32)",
    "mxfp6_e2m3": "scaled(e2m3,32)",
    "mxfp6_e3m2": "scaled(e3m2,32)",
    "mxfp4": "scaled(e2m1,32)",
    "mxint8": "scaled(fixed(8,6),32)",
    "nvfp4": "scaled(e2m1,16,scale=e4m3,rule=two_level)",
    "nvfp4_torchao": "scaled(e2m1,16,scale=e4m3,rule=two_level_torchao)",
    "nvfp4_4over6": "scaled(e2m1,16,scale=e4m3,rule=two_level_headroom,search=[1,1.5])",
    "ue5m3": _ML_DTYPES["float8_e5m3fnu"],
}


def _p3109(match: re.Match[str]) -> Float:
    width, precision, signed = int(match[1]), int(match[2]), match[3] == "s"
    specials = "p3109" if match[4] == "e" else "fnuz"
    return Float(width - signed - (precision - 1), precision - 1, specials=specials, signed=signed)


for _name, _spec in _CATALOGUE.items():
    add_name(_name, partial(get_format, _spec))
# binary<width>p<precision><signed or unsigned><extended or finite>
add_pattern(r"binary([1-9][0-9]?)p([1-9][0-9]?)([su])([ef])", _p3109)


def register_format(name: str, fmt: Format | str) -> None:
    """Give a format a name, which this process then takes wherever it takes a format.

    A name is letters, digits and underscores, in any case. One that means another format is
    refused. Pickles and stored files hold the format itself, and so do not need the name.
    """
    found = get_format(fmt)
    get_format(str(found)).max  # noqa: B018 - a family's faults show now, and not in a later list
    if not (
        isinstance(name, str)
        and name.lower() in format_names()
        and named_format(name.lower()) == found
    ):
        add_name(name, lambda: found, by_user=True)


def display_name(fmt: Format) -> str:
    """For tables and plots: its name, if it has one."""
    return name_of(fmt) or short_name(fmt)


def format_text(fmt: Format) -> str:
    """For files and the command line, whose reader may lack the user's names."""
    return name_of(fmt, built_in=True) or str(fmt)
