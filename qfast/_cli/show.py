"""`qfast show`."""

import textwrap
from argparse import Namespace

from qref._formats import (
    MAX_LISTED_BITS,
    Codebook,
    Float,
    Format,
    Scaled,
    Table,
    format_names,
    overflow_rules,
    short_name,
)

from .._plan.dtypes import get_format
from .files import check_outputs
from .format_plot import plot_format
from .terminal import UsageError, checking_usage, new_table, results_console

_MOST_VALUES = 256
_VALUES_AT_EACH_END = 16


def main(arguments: Namespace) -> int:
    if arguments.format is None and arguments.plot is not None:
        raise UsageError("--plot needs a format, as in `qfast show e4m3 --plot e4m3.png`")
    if arguments.format is None:
        _list_names()
    else:
        with checking_usage():
            fmt = get_format(arguments.format)
        if arguments.plot is not None:
            check_outputs(plot=arguments.plot)
            plot_format(fmt, arguments.plot)
        _show(fmt)
    return 0


def _list_names() -> None:
    table = new_table("Name", "Format", ">Bits", ">Largest", ">Smallest")
    for name in format_names():
        fmt = get_format(name)
        table.add_row(
            name, _brief(fmt), str(fmt.bits), f"{fmt.max:.6g}", f"{fmt.smallest_subnormal:.6g}"
        )
    console = results_console()
    console.print(table)
    console.print("\nP3109 formats are binary<width>p<precision><s|u><e|f>.")
    console.print("Others are text: 'float(4,3,bias=11)', 'fixed(8,4)', 'posit(9,1)', 'takum(12)'.")
    console.print("A format that a Python file defines is file.py:NAME.")


def _brief(fmt: Format) -> str:
    """Text with names for its parts, which keeps the list narrow."""
    if isinstance(fmt, Scaled):
        element, scale = (next(iter(_names(part)), str(part)) for part in (fmt.element, fmt.scale))
        rule = str(fmt).rpartition(",rule=")[2]  # with any search, and the closing bracket
        return f"scaled({element},{fmt.block},scale={scale},rule={rule}"
    if isinstance(fmt, Table | Codebook):
        return f"a {fmt._family} of {len(fmt.values())} values"
    return short_name(fmt)


def _names(fmt: Format) -> list[str]:
    return [name for name in format_names() if get_format(name) == fmt]


def _show(fmt: Format) -> None:
    specials = {"infinity": fmt.has_infinity, "NaN": fmt.has_nan, "-0": fmt.has_negative_zero}
    facts = {
        "format": short_name(fmt),
        "names": ", ".join(_names(fmt)) or "none",
        "bits": fmt.bits,
        **({"bias": fmt.bias} if isinstance(fmt, Float) else {}),
        **({"limits": "those of the element, at a scale of 1"} if isinstance(fmt, Scaled) else {}),
        "max": fmt.max,
        "min": fmt.min,
        "smallest normal": fmt.smallest_normal,
        "smallest positive": fmt.smallest_subnormal,
        "eps": fmt.eps,
        "special codes": ", ".join(name for name, has in specials.items() if has) or "none",
        "overflow rules": ", ".join(overflow_rules(fmt)),
    }
    for name, value in facts.items():
        print(f"{name:19}{value}")
    if fmt.bits > MAX_LISTED_BITS:
        return
    values = fmt.values()
    print(f"\n{len(values):,} finite values", end="")
    if values == [-value for value in reversed(values)]:
        print(", symmetric about zero", end="")
        values = [value for value in values if value >= 0]
    words = list(map(repr, values))
    if len(words) > _MOST_VALUES:
        words[_VALUES_AT_EACH_END:-_VALUES_AT_EACH_END] = ["..."]
    print(":", textwrap.fill(" ".join(words), 80, break_on_hyphens=False), sep="\n")
