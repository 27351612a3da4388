"""What a run covers."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

import qfast
import qref
from qref import Format
from qref._formats import check_choice, check_int, check_overflow, check_rounding, overflow_rules

from ..expected.steps import check_has_steps, has_sweep
from .sweep import sweep

# These differ from their neighbours in nothing but width.
_LEFT_OUT = {f"{prefix}int{width}" for prefix in ("", "u") for width in (3, 5, 6, 7)} | {"uint16"}

# Long enough to be looked up by bucket, with three values too near for any bucket to part them.
_UNEVEN = sorted([*(i**3 / 512 for i in range(-35, 46)), 1 + 2**-20, 1 + 2**-19])

# Formats with no name, for the parameters that the named ones leave alone.
_UNNAMED = (
    "float(4,3,specials=none)",
    "float(4,3,subnormals=false)",
    "float(4,3,subnormals=flush)",
    "float(4,3,subnormals=flush_after)",
    "float(8,23,subnormals=flush_after)",
    "float(3,0,bias=4,specials=none)",
    "float(3,2,bias=-3,zero=false)",
    "float(1,3)",
    "float(4,2,bias=140)",
    "float(9,1)",
    "float(3,3,bias=1070,specials=fn)",
    "binary6p3ue",
    "binary5p2sf",
    "fixed(8,4)",
    "fixed(8,8,symmetric=true)",
    "fixed(6,-3)",
    "fixed(5,9,signed=false)",
    "fixed(6,147)",
    "fixed(25,12)",
    "fixed(53,-4)",
    "posit(2,2)",
    "posit(5,1)",
    "posit(7,2)",
    "posit(8,0)",
    "posit(8,1)",
    "posit(9,2)",
    "posit(10,3)",
    "posit(12,4)",
    "table([-3,-1,1,1.5,100])",
    "table([0.25,1,4,16],thresholds=[0.5,2,8])",
    f"table({_UNEVEN})",
    "codebook([0,1,-0.0,-1,3,nan,inf,-inf,0.25,-6,3])",
    "scaled(takum(5),8,scale=hif8)",
    "scaled(e2m1,8,scale=hif8,rule=two_level)",
    "scaled(e4m3,32,rule=rceil)",
    "scaled(e2m1,32,rule=ceil)",
    "scaled(e2m1,32,rule=even)",
    "scaled(e2m1,(16,16),scale=e4m3,rule=two_level)",
    "scaled(e4m3,tensor,scale=float32,rule=absmax)",
    "scaled(e5m2,channel,scale=bfloat16,rule=absmax)",
    "scaled(fixed(8,6,symmetric=true),axis)",
    "scaled(posit(6,1),5,scale=e5m2,rule=rceil)",
    "scaled(nf4,64,scale=float32,rule=absmax)",
    "scaled(uint4,128,scale=float16,rule=minmax)",
    "scaled(int8,16,scale=float32,rule=minmax)",
    "scaled(int4,32,scale=float32,rule=symmetric)",
    "scaled(int4,6,scale=bfloat16,rule=minmax,search=[1,0.96,1.0625])",
    "scaled(e2m1,8,search=[2,1,0.75])",
)
_GROUPS = (
    "scaled(int4,16,scale=bfloat16,rule=minmax)",
    "scaled(int8,16,scale=float16,rule=symmetric)",
)


@dataclass(frozen=True)
class Selection:
    """An empty tuple, or None, leaves the choice to the level."""

    formats: tuple[Format, ...] = ()
    roundings: tuple[str, ...] = ()
    overflow: str | None = None
    seed: int = 0
    level: int = 1
    shard: tuple[int, int] = (1, 1)  # i of n

    def kernel_formats(self) -> list[Format]:
        names = [name for name in qref.format_names() if name not in _LEFT_OUT]
        formats = dict.fromkeys(self.formats or map(qref.get_format, [*names, *_UNNAMED]))
        return [fmt for fmt in formats if self.overflows(fmt)]

    def oracle_formats(self) -> list[Format]:
        """Those, every other posit size that softposit has, and more of compressed-tensors'."""
        posits = [qref.Posit(16, 1), *map(qref.Posit, range(2, 33))]
        more = [] if self.formats else [*posits, *map(qref.get_format, _GROUPS)]
        return list(dict.fromkeys([*self.kernel_formats(), *filter(self.overflows, more)]))

    def swept_formats(self) -> list[Format]:
        return list(filter(self.overflows, dict.fromkeys(self.formats or sweep(self.seed))))

    def exhausted_formats(self) -> list[Format]:
        """Every named unscaled format of up to 16 bits, and the MX formats."""
        named = map(qref.get_format, qref.format_names())
        narrow = [fmt for fmt in named if fmt.bits <= 16 and has_sweep(fmt)]
        return list(filter(self.overflows, dict.fromkeys(self.formats or narrow)))

    def modes(self) -> tuple[str, ...]:
        return self.roundings or qref.ROUNDING_MODES

    def overflows(self, fmt: Format) -> list[str]:
        return [rule for rule in overflow_rules(fmt) if self.overflow in (None, rule)]

    def covers(self, rounding: str, overflow: str) -> bool:
        return rounding in self.modes() and self.overflow in (None, overflow)


def checked_selection(
    specs: Iterable[Any],
    modes: Iterable[str],
    overflow: str | None,
    seed: int,
    level: int,
    shard: tuple[int, int] = (1, 1),
) -> Selection:
    formats = tuple(dict.fromkeys(map(qfast.get_format, specs)))
    roundings = tuple(dict.fromkeys(map(check_rounding, modes)))
    if overflow is not None:
        check_choice("overflow rule", overflow, qref.OVERFLOW_RULES)
        for fmt in formats:
            check_overflow(overflow, fmt)
    seed, level = check_int("seed", seed, 0, 2**64 - 1), check_int("level", level, 1, 3)
    for fmt in formats:
        if isinstance(fmt, qref.Scaled):
            qfast.quantize(np.ones((2, 2), np.float32), fmt)  # refuses a rule that has no kernel
    if level == 3:
        for fmt, rounding in product(formats or [qref.Fixed(8)], roundings or ["nearest_even"]):
            check_has_steps(fmt, rounding, overflow or "standard")
    return Selection(formats, roundings, overflow, seed, level, shard)
