"""What a run covers."""

from dataclasses import dataclass

import qref
from qref import Format
from qref._formats import overflow_rules

# These differ from their neighbours in nothing but width.
_LEFT_OUT = {f"{prefix}int{width}" for prefix in ("", "u") for width in (3, 5, 6, 7)} | {"uint16"}

# Formats with no name, for the parameters that the named ones leave alone.
_UNNAMED = (
    "float(4,3,specials=none)",
    "float(4,3,subnormals=false)",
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
    "scaled(e4m3,32,rule=rceil)",
    "scaled(e2m1,32,rule=ceil)",
    "scaled(e2m1,32,rule=even)",
    "scaled(e2m1,(16,16),scale=e4m3,rule=two_level)",
    "scaled(e4m3,tensor,scale=float32,rule=absmax)",
    "scaled(e5m2,channel,scale=bfloat16,rule=absmax)",
    "scaled(fixed(8,6,symmetric=true),axis)",
    "scaled(posit(6,1),5,scale=e5m2,rule=rceil)",
    "scaled(nf4,64,scale=float32,rule=absmax)",
)


@dataclass(frozen=True)
class Selection:
    """An empty tuple, or None, leaves the choice to level 1."""

    formats: tuple[Format, ...] = ()
    roundings: tuple[str, ...] = ()
    overflow: str | None = None
    seed: int = 0

    def kernel_formats(self) -> list[Format]:
        names = [name for name in qref.format_names() if name not in _LEFT_OUT]
        formats = dict.fromkeys(self.formats or map(qref.get_format, [*names, *_UNNAMED]))
        return [fmt for fmt in formats if self.overflows(fmt)]

    def oracle_formats(self) -> list[Format]:
        """Those, and every other posit size that softposit has."""
        posits = [] if self.formats else [qref.Posit(16, 1), *map(qref.Posit, range(2, 33))]
        return list(dict.fromkeys([*self.kernel_formats(), *filter(self.overflows, posits)]))

    def modes(self) -> tuple[str, ...]:
        return self.roundings or qref.ROUNDING_MODES

    def overflows(self, fmt: Format) -> list[str]:
        return [rule for rule in overflow_rules(fmt) if self.overflow in (None, rule)]

    def covers(self, rounding: str, overflow: str) -> bool:
        return rounding in self.modes() and self.overflow in (None, overflow)
