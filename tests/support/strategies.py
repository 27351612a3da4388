"""Hypothesis strategies for formats and tensors."""

import math
from itertools import pairwise

import numpy as np
import torch
from hypothesis import HealthCheck, reject, settings
from hypothesis import strategies as st

from qfast.conformance.cases.inputs import brief_inputs
from qref import Codebook, Fixed, Float, Posit, Scaled, Table, Takum, get_format

from .helpers import DTYPES

RULES = ("floor", "ceil", "even", "rceil", "absmax", "two_level", "two_level_torchao")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Exponents that put a format's range across an end of float16's, float32's or float64's.
_SHIFTS = st.one_of(*(st.integers(c - 30, c + 30) for c in (0, -125, 140, -1000, 1050)))


def _build(family, *arguments, **options):
    try:
        return family(*arguments, **options)
    except ValueError:
        reject()


@st.composite
def floats(draw, max_exp_bits=11, max_man_bits=52):
    man_bits = st.integers(0, min(3, max_man_bits)) | st.integers(0, max_man_bits)
    usually = st.sampled_from([True, True, False])
    return _build(
        Float,
        draw(st.integers(1, max_exp_bits)),
        draw(man_bits),
        bias=draw(st.none() | _SHIFTS),
        specials=draw(st.sampled_from(["ieee", "fn", "none", "fnuz", "p3109"])),
        subnormals=draw(usually | st.sampled_from([True, "flush", "flush_after"])),
        signed=draw(usually),
        zero=draw(usually),
    )


@st.composite
def fixeds(draw, max_width=53):
    flags = draw(st.sampled_from([{}, {"signed": False}, {"symmetric": True}]))
    return _build(Fixed, draw(st.integers(1, max_width)), draw(_SHIFTS), **flags)


def posits(max_width=32):
    return st.builds(Posit, st.integers(2, max_width), st.integers(0, 4))


formats = floats() | fixeds() | posits()
small_formats = floats(4, 3) | fixeds(7) | posits(8)


@st.composite
def tables(draw):
    numbers = st.integers(-8, 8).map(lambda n: n / 2) | st.floats(-4, 4, width=32)
    numbers = draw(st.sampled_from([numbers, st.floats(allow_nan=False, allow_infinity=False)]))
    values = sorted(draw(st.sets(numbers, min_size=1, max_size=40)))
    thresholds = [draw(st.sampled_from([lo, lo / 2 + hi / 2])) for lo, hi in pairwise(values)]
    return _build(Table, values, thresholds=draw(st.sampled_from([None, thresholds])))


@st.composite
def codebooks(draw, summable=False):
    """In any order, with repeats, zeros of either sign, infinities and NaN."""
    numbers = st.integers(-8, 8).map(lambda n: n / 2) | st.floats(
        -4, 4, width=16 if summable else 32
    )
    if not summable:
        numbers = draw(st.sampled_from([numbers, st.floats(-1e300, 1e300)]))
    specials = st.sampled_from([0.0, -0.0, math.inf, -math.inf, math.nan])
    values = [
        *draw(st.lists(numbers, min_size=2, max_size=20)),
        *draw(st.lists(specials, max_size=5)),
    ]
    values = draw(st.permutations(values))
    ordered = sorted({v for v in values if v == v})
    ordered = draw(st.sampled_from([ordered, [v for v in ordered if math.isfinite(v)]]))
    thresholds = [
        hi - 1 - abs(hi) if lo == -math.inf
        else draw(st.sampled_from([lo, lo + 9 if hi == math.inf else lo / 2 + hi / 2]))
        for lo, hi in pairwise(ordered)
    ]  # fmt: skip
    return _build(Codebook, values, thresholds=draw(st.sampled_from([None, None, thresholds])))


families = st.builds(Takum, st.integers(2, 10)) | st.just(get_format("hif8"))
listed = codebooks() | families
elements = (
    formats | tables() | listed | st.sampled_from(["e2m1", "e4m3", "int8", "nf4"]).map(get_format)
)


@st.composite
def scaled_formats(draw):
    block = draw(st.sampled_from([1, 3, 16, 32, (2, 5), (16, 16), "axis", "channel", "tensor"]))
    scale = draw(st.sampled_from(["e8m0", "e4m3", "bfloat16", "float32", "float64", "int8"]))
    scale = draw(st.sampled_from([scale, scale, scale, draw(listed)]))
    return _build(Scaled, draw(elements), block, scale=scale, rule=draw(st.sampled_from(RULES)))


@st.composite
def wide_ranging(draw, shape, dtype):
    """Of any size that the dtype has, with few significant bits so that there are ties."""
    generator, info = torch.Generator().manual_seed(draw(st.integers(0, 99))), torch.finfo(dtype)
    size = draw(st.sampled_from([1, 1, 100, info.max / 4, info.tiny, info.tiny / 1000]))
    x = torch.randn(shape, generator=generator).bfloat16().double() * size
    x *= (
        2.0
        ** -torch.randint(draw(st.sampled_from([1, 5, 150])), shape, generator=generator).double()
    )
    for special in draw(st.sets(st.sampled_from([0.0, math.inf, math.nan]), max_size=1)):
        x[torch.rand(shape, generator=generator) < draw(st.sampled_from([0.03, 0.9]))] = special
    return x.to(dtype)


dtypes = st.sampled_from(DTYPES)
seeds = st.integers(0, 2**64 - 1)


def edge_cases(fmt, dtype):
    """The ends of the format's range, and values and boundaries between, in ascending magnitude."""
    return brief_inputs(fmt, seed=0)[DTYPES.index(dtype)]


@st.composite
def shapes(draw):
    """Of up to a few thousand elements, so that rows cross vectors and blocks."""
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    if draw(st.booleans()):
        room = 3500 // max(math.prod(shape), 1)
        shape.insert(draw(st.integers(0, len(shape))), draw(st.integers(1, room)))
    return tuple(shape)


@st.composite
def laid_out(draw, values):
    """A tensor equal to `values`, in any order of dimensions, with gaps and an offset."""
    order = draw(st.permutations(range(values.ndim)))
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in order]
    starts = [draw(st.integers(0, 1)) for _ in order]
    sizes = [
        start + step * values.shape[d] for d, start, step in zip(order, starts, steps, strict=True)
    ]
    view = torch.full(sizes, 7, dtype=values.dtype)
    view = view[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    return view.permute(np.argsort(order).tolist()).copy_(values)


@st.composite
def calls_with_blocks(draw, shapes, dtype):
    """An input of one of these shapes, and the options to round it with."""
    x = draw(laid_out(draw(wide_ranging(draw(st.sampled_from(shapes)), dtype))))
    axis = draw(st.integers(-x.ndim, x.ndim - 1))
    return x, {"axis": axis, "seed": 3, "dtype": draw(st.just(dtype) | dtypes)}
