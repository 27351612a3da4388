"""Chooses the lanes and the passes for a call, and gathers its constants."""

import struct
from functools import lru_cache
from typing import Any, NamedTuple

from qref._formats import STOCHASTIC_MODES, Float, ListedFormat, Scaled

from .coding import Coding, coding_for
from .dtypes import FLOAT32, FLOAT64, DType
from .lanes import (
    float32_serves,
    float32_serves_codes,
    float32_serves_scaled,
    products_fit,
    results_fit,
)
from .rounding import Options, Rounding, rounding_for
from .scaling import Rule, Scaling, Trials, scaling_for, trials_for
from .tables import Tables, search_for

_WORD = struct.Struct("=Q")


class Task(NamedTuple):
    """What a call does beside rounding."""

    scale: bool = False
    zero_point: bool = False
    reads_codes: int = 0  # their size in bytes
    writes_codes: int = 0
    narrow_codes: bool = False  # whether the backend's 32-bit lanes can serve codes


class Plan(NamedTuple):
    """csrc/call/plan.h describes the fields."""

    input: DType
    output: DType
    staged: DType
    input_code_bytes: int
    output_code_bytes: int
    stores: bool
    random_bits: int
    rounding: Rounding
    storing: Rounding
    shifted: Rounding
    to_scale: Rounding
    nearest: Rounding
    scaling: Scaling
    trials: Trials
    coding: Coding
    tables: Tables  # the element's, the scale's, and the element's to nearest
    multipliers: tuple[int, ...]  # as patterns. The tables' arrays start with them too

    @property
    def working(self) -> DType:
        return FLOAT64 if self.staged == FLOAT64 else FLOAT32

    def packed(self) -> bytes:
        """As the compiled modules read it."""
        return pack_words((self[:-2], self.tables.layouts)) + self.tables.arrays


@lru_cache(maxsize=1024)  # plans have most of their parts in common
def pack_words(fields: tuple[Any, ...]) -> bytes:
    if isinstance(fields, DType):
        fields = (fields.code,)
    parts = [pack_words(x) if isinstance(x, tuple) else _WORD.pack(x % 2**64) for x in fields]
    return b"".join(parts)


class _Passes(NamedTuple):
    staged: DType  # what the rounding runs on
    held: DType  # what an element must fit once it is rounded
    stores: bool  # whether a second rounding takes it to the output
    single: bool = False  # whether 64-bit lanes stand in for float32 arithmetic
    caps: bool = False  # whether the product with a scale is limited to the output's range


@lru_cache(maxsize=256)
def make_plan(options: Options, source: DType, output: DType, task: Task) -> Plan:
    """With codes, `source` is still the dtype that sets the precision of scaling."""
    fmt = options.fmt
    element = (
        options._replace(fmt=fmt.element, overflow="saturate")
        if isinstance(fmt, Scaled)
        else options
    )
    scaled = isinstance(fmt, Scaled) or task.scale
    task = task._replace(narrow_codes=task.narrow_codes and float32_serves_codes(element, source))
    if task.writes_codes:
        narrow = task.narrow_codes and (
            not scaled or float32_serves_scaled(fmt, element, FLOAT32, task.zero_point)
        )
        output = FLOAT32 if narrow else FLOAT64
    if scaled:
        passes = _scaled_passes(options, element, source, output, task)
    else:
        passes = _unscaled_passes(options, FLOAT64 if task.reads_codes else source, output)
    working = FLOAT64 if passes.staged == FLOAT64 else FLOAT32
    precision = FLOAT32 if passes.single else working

    first = shifted = element
    if task.zero_point and not task.reads_codes:
        # The rule waits for the zero point. Wrapping early is harmless, and keeps the sum exact.
        first = element._replace(overflow="wrap" if element.overflow == "wrap" else "ignore")
        if element.rounding in STOCHASTIC_MODES:
            shifted = element._replace(rounding="nearest_even")
    storing = Options(
        Float(output.exp_bits, output.man_bits), "nearest_even", "saturate_finite", 32
    )
    to_scale = (
        storing._replace(fmt=fmt.scale, overflow="saturate") if isinstance(fmt, Scaled) else storing
    )

    writes, reads = bool(task.writes_codes), bool(task.reads_codes)
    scaling = scaling_for(options, task.scale, working, precision, writes)
    table = search_for(element, working, passes.held, writes_codes=writes, reads_codes=reads)
    scale_table = None
    if scaling.rule not in (Rule.none, Rule.given, Rule.power_of_two) and not reads:
        scale_table = search_for(to_scale, working, precision, always_finite=True)
    trials, multipliers = (Trials(), ()) if reads else trials_for(fmt, source, working)
    rounding = to_nearest = rounding_for(first, working, passes.held)
    nearest_table = None
    if multipliers or scaling.rule == Rule.minmax:
        nearest = element._replace(rounding="nearest_even")
        to_nearest = rounding_for(nearest, working, precision)
        nearest_table = search_for(nearest, working, precision)
    return Plan(
        FLOAT64 if task.reads_codes else source,
        output,
        passes.staged,
        task.reads_codes,
        task.writes_codes,
        passes.stores,
        options.random_bits,
        rounding,
        rounding_for(storing, working, working),
        rounding_for(shifted, working, passes.held),
        rounding_for(to_scale, working, precision),
        to_nearest,
        scaling._replace(largest=working.pattern(output.max)) if passes.caps else scaling,
        trials,
        coding_for(element.fmt, writes, working),
        Tables(table, scale_table, nearest_table, first=pack_words(multipliers)),
        multipliers,
    )


def _unscaled_passes(options: Options, source: DType, output: DType) -> _Passes:
    working = FLOAT32 if float32_serves(options, source, output) else FLOAT64
    if isinstance(options.fmt, ListedFormat):
        return _Passes(working, output, stores=False)
    stores = not results_fit(options, source, output)
    narrow = source == output and working == FLOAT32 and not stores
    return _Passes(source if narrow else working, output, stores)


def _scaled_passes(
    options: Options, element: Options, source: DType, output: DType, task: Task
) -> _Passes:
    fmt = options.fmt
    exact = isinstance(fmt, Scaled) and fmt._rule._is_exact
    wide = FLOAT64 in (source, output) or (task.reads_codes > 0 and not task.narrow_codes)
    if not wide and float32_serves_scaled(fmt, element, output, task.zero_point):
        # A code need not have come from an input, so nothing is assumed of its value.
        fits = products_fit(fmt, FLOAT32 if task.reads_codes else source, output)
        return _Passes(FLOAT32, FLOAT32, stores=output != FLOAT32 and not fits, caps=fits)
    single = source != FLOAT64 and not exact
    product = FLOAT32 if single else FLOAT64
    held = FLOAT64 if task.writes_codes or task.zero_point else product
    return _Passes(FLOAT64, held, not output.holds(product), single)
