"""The loops for whole blocks in dense rows, which take a run only if all its blocks are ordinary.

The portable backend has no such loops, and shares no code with them.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch

import qfast
from qfast._ops.codes import packed

from ..support.helpers import COMPILED, assert_same_bits, reference

NARROW = (torch.float16, torch.bfloat16, torch.float32)
FORMATS = (
    "mxfp8_e4m3",
    "mxfp4",
    "nvfp4",
    "mxfp8_e5m2",
    "mxfp6_e2m3",
    "mxint8",
    "nvfp4_torchao",
    "scaled(e2m1,16,rule=rceil)",
    "scaled(float8_e4m3fnuz,32,rule=ceil)",
    "scaled(float(4,9),64,rule=even)",
    "scaled(float(7,2),32)",
    "scaled(e3m2,512)",
    "scaled(e2m1,32,scale=e4m3)",
    "scaled(e4m3,128,scale=float32,rule=absmax)",
    "scaled(int4,16,scale=float16,rule=absmax)",
    "scaled(uint4,32,scale=float16,rule=minmax)",
    "scaled(fixed(8,3),16,scale=e4m3,rule=minmax)",
)
# The portable backend is slow at these, so they get fewer inputs.
SEARCHES = (
    "nvfp4_4over6",
    "scaled(e4m3,32,search=[1,2])",
    "scaled(int4,16,scale=float32,rule=symmetric,search=[1,1.0000001,0.9999999])",
    "scaled(uint2,64,scale=bfloat16,rule=minmax,search=[0.75,1,9])",
)


def hard_rows(dtype, exponents, width=1536, seed=0):
    """A row for each exponent. Most values have few bits, so ties abound, and some are a last bit
    to either side of those. There are zeros of both signs, and runs of them."""
    generator = torch.Generator().manual_seed(seed)

    def draw(low, high):
        return torch.randint(low, high, (len(exponents), width), generator=generator)

    below = torch.minimum(draw(0, 4) ** draw(0, 4), draw(0, 40))
    powers = torch.as_tensor(exponents)[:, None] - below
    x = torch.ldexp((draw(32, 64) >> draw(0, 5)).double() / 32, powers.double())
    x = x.clamp(max=torch.finfo(dtype).max).to(dtype)
    bits = x.view(torch.int32 if dtype == torch.float32 else torch.int16)
    bits -= ((draw(0, 4) == 0) & (bits > 0)).to(bits.dtype)
    bits += ((draw(0, 4) == 0) & (x < torch.finfo(dtype).max)).to(bits.dtype)
    x[draw(0, 20) == 0] = 0
    x[::3, 512:1024] = x[:, 7] = 0
    return torch.where(draw(0, 2) == 0, x, -x)


def every_exponent(dtype):
    return range(-26, 17) if dtype == torch.float16 else [*range(-140, -80), *range(80, 129), 0]


def cases(dtype):
    """Each input, with the axis of its blocks."""
    moderate = hard_rows(dtype, [3, 0, -2, 5] * 16, seed=1)
    spoiled = moderate[:12].clone()
    spoiled[1, 40], spoiled[6, -1], spoiled[11, 0] = torch.nan, torch.inf, -torch.inf
    extreme = hard_rows(dtype, every_exponent(dtype))
    for x in (moderate, spoiled, extreme, moderate[:3, :96].clone(), moderate.view(-1)[1:4097]):
        yield x, -1
    yield moderate[:, :96].t().contiguous().t(), 0
    for x in (moderate, spoiled, moderate[:50, 3:99], moderate[:, :1120].reshape(2, 32, -1)):
        yield x, -2
    yield extreme.view(-1, 32), 0


def check_rounding(x, axis, fmt, rounding, contexts):
    options = {"axis": axis, "seed": 3, "offset": 5}
    with qfast.use_backend("portable"):
        expected = qfast.quantize(x, fmt, rounding, **options)
    for context in contexts:
        with context():
            assert_same_bits(qfast.quantize(x, fmt, rounding, **options), expected)


def check_packing(x, axis, fmt, contexts):
    with qfast.use_backend("portable"):
        expected = qfast.pack(x, fmt, axis=axis, check=False).state_dict()
    for context in contexts:
        with context():
            got = qfast.pack(x, fmt, axis=axis, check=False).state_dict()
        for name in ("data", "scales", "tensor_scale", "zero_points"):
            if name in expected:
                assert got[name].numpy().tobytes() == expected[name].numpy().tobytes(), name


def check_format(fmt, dtype, contexts):
    for x, axis in cases(dtype):
        check_rounding(x, axis, fmt, "nearest_even", contexts)
        if fmt in FORMATS[:3] or "absmax" in fmt:
            check_rounding(x, axis, fmt, "stochastic", contexts)
        if axis != -2:
            check_packing(x, axis, fmt, contexts)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("fmt", FORMATS)
def test_every_build_agrees(fmt, dtype):
    check_format(fmt, dtype, [partial(qfast.use_backend, name) for name in COMPILED])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("fmt", SEARCHES)
def test_estimates_never_change_a_search(fmt, dtype):
    """Multipliers a last bit apart, and squares that leave float32's range, need the exact sums."""
    extreme = [-13, 13] if dtype == torch.float16 else [-90, -70, -31, -29, 49, 51, 70]
    contexts = [partial(qfast.use_backend, name) for name in COMPILED]
    for exponents in ([3, 0, -2, 5] * 2, *([e] * 2 for e in extreme)):
        check_rounding(hard_rows(dtype, exponents), -1, fmt, "nearest_even", contexts)


@pytest.mark.skipif(len(COMPILED) < 2, reason="needs a vector build")
@pytest.mark.parametrize("fmt", FORMATS[:3])
def test_only_ordinary_blocks_are_packed_in_one_pass(fmt):
    x = hard_rows(torch.bfloat16, [0] * 40)
    with mock.patch.object(packed, "_in_steps", wraps=packed._in_steps) as in_steps:
        result = qfast.pack(x, fmt)
        assert in_steps.call_count == 0
        assert_same_bits(qfast.Packed(**vars(result)).unpack(), qfast.quantize(x, fmt))
        x[-1, -1] = torch.inf
        assert_same_bits(qfast.pack(x, fmt).unpack(), qfast.quantize(x, fmt))
        assert in_steps.call_count == 1


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("fmt", FORMATS[:3])
def test_against_the_reference(fmt, dtype):
    x = hard_rows(dtype, [2] * 32, width=32)
    for axis in (0, 1):
        assert_same_bits(qfast.quantize(x, fmt, axis=axis), reference(x, fmt, axis=axis))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_in_place_and_past_the_cache(dtype):
    x = hard_rows(dtype, [1] * 32, width=2048)
    for fmt in FORMATS[1:3]:
        for axis in (0, 1):
            with qfast.use_backend("scalar" if COMPILED else "portable"):
                expected = qfast.quantize(x, fmt, axis=axis).repeat(128, 1).view(torch.uint8)
            large = x.repeat(128, 1)
            for out in (torch.empty_like(large), large):
                qfast.quantize(large, fmt, axis=axis, out=out)
                assert torch.equal(out.view(torch.uint8), expected)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_flush_to_zero_changes_nothing(dtype):
    @contextmanager
    def flushing():
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor has no flush-to-zero mode")
        try:
            yield
        finally:
            torch.set_flush_denormal(False)

    x = hard_rows(dtype, every_exponent(dtype))
    for fmt in FORMATS[1:3]:
        for rows in (x, x[:8], x[24:32]):
            with flushing():
                got = qfast.quantize(rows, fmt)
            assert_same_bits(got, qfast.quantize(rows, fmt))
            check_packing(rows, -1, fmt, [flushing])


@pytest.mark.parametrize("dtype", NARROW[1:], ids=str)
@pytest.mark.parametrize("fmt", ["nvfp4", "nvfp4_torchao"])
def test_a_tensor_scale_whose_reciprocal_overflows(fmt, dtype):
    for exponent in range(-124, -112):
        x = torch.tensor([1.5, 0.0, -0.25, 1.0]).repeat(16).mul(2.0**exponent).to(dtype)
        assert_same_bits(qfast.quantize(x, fmt), reference(x, fmt))
        check_packing(x, -1, fmt, [nullcontext])
