"""What a design is meant to do, and the options that say so to `qfast vectors`."""

from dataclasses import dataclass, field

from .layouts import LAYOUTS

_BLOCKS = {
    "mxfp8": ("e4m3", 32),
    "mxfp8_e5m2": ("e5m2", 32),
    "mxfp4": ("e2m1", 32),
    "mxint8": ("fixed(8,6)", 32),
    "nvfp4": ("e2m1", 16),
}


@dataclass
class Unit:
    """`design(unit)` is the right twin, and `design(unit, fault)` is wrong for each of `faults`."""

    design: type
    format: str
    op: str
    input: str
    faults: list[str] = field(kw_only=True)
    rounding: str = "nearest_even"
    random_bits: int | None = None
    flags: bool = False
    tininess: str | None = None
    length: int | None = None
    addend: str | None = None
    accumulator: str | None = None
    chunk: int | None = None  # the accumulator's

    def __post_init__(self):
        self.is_scaled = self.format in _BLOCKS
        element, self.length = _BLOCKS.get(self.format, (self.format, self.length))
        self.result = LAYOUTS[element]
        names = self.input.split(",")
        self.inputs = LAYOUTS[names[0]], LAYOUTS[names[-1]]

    def options(self):
        values = {
            "--op": self.op,
            "--input": self.input,
            "--rounding": not self.accumulator
            and self.rounding != "nearest_even"
            and self.rounding,
            "--random-bits": self.random_bits,
            "--tininess": self.tininess,
            "--length": self.op == "dot" and self.length,
            "--addend": self.addend,
            "--accumulator": self.accumulator,
        }
        words = [str(word) for pair in values.items() if pair[1] for word in pair]
        return [self.format, *words, *["--flags"] * self.flags]

    def __str__(self):
        return "-".join(word for word in self.options() if not word.startswith("--"))
