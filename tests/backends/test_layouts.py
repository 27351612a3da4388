"""Layouts that have a path of their own must give the bits of a contiguous tensor."""

import pytest
import torch

import qfast

from ..support.helpers import DTYPES, assert_same_bits, normal

FORMATS = ("e2m1", "mxfp4", "nvfp4", "scaled(e4m3,(4,16))", "scaled(e2m1,channel)")


def views():
    for shape in ((2, 64, 8, 8), (3, 3, 37, 41), (2, 600, 7, 7), (5, 16, 1, 3), (2, 32, 6, 6)):
        yield normal(*shape).contiguous(memory_format=torch.channels_last)
    yield normal(19, 1000).T
    yield normal(9, 65540).T
    yield normal(6, 20, 12).permute(2, 0, 1)
    yield normal(100, 128)[:, :64]
    yield normal(100, 48)[:, 16:]
    yield normal(100, 129)[:, ::2]


@pytest.mark.parametrize("fmt", FORMATS)
def test_strided_inputs(compiled_backend, fmt):
    for index, x in enumerate(views()):
        x = x if index % 3 else x.bfloat16()
        for rounding, offset in (
            ("nearest_even", 0),
            ("stochastic", 0),
            ("stochastic", 2**34 - 1001),
        ):
            options = {"axis": 1, "seed": 1, "offset": offset}
            expected = qfast.quantize(x.contiguous(), fmt, rounding, **options)
            assert_same_bits(qfast.quantize(x, fmt, rounding, **options), expected)


def transposed(dtype):
    yield normal(301, 259, dtype=dtype).T
    yield normal(3, 130, 5, 47, dtype=dtype).permute(0, 3, 2, 1)[..., 1:]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_output_in_another_order(compiled_backend, dtype):
    for x in transposed(dtype):
        for fmt in FORMATS[:3]:
            expected = qfast.quantize(x.contiguous(), fmt, "stochastic", seed=1)
            out = torch.full(x.shape, torch.nan, dtype=dtype)
            assert_same_bits(qfast.quantize(x, fmt, "stochastic", seed=1, out=out), expected)


@pytest.mark.parametrize("fmt", ["e4m3", "e2m1", "fixed(8,symmetric=true)", "nf4", "posit(7,1)"])
def test_many_codes_of_one_byte(compiled_backend, fmt):
    codes = qfast.encode(normal(5000) * 40, fmt)
    for dtype in DTYPES:
        expected = torch.cat([qfast.decode(part, fmt, dtype) for part in codes.split(1000)])
        assert_same_bits(qfast.decode(codes, fmt, dtype), expected)
        assert_same_bits(qfast.decode(codes.repeat_interleave(2)[::2], fmt, dtype), expected)
    if fmt != "e4m3":
        codes[4321] = 128
        for view in (codes, codes.repeat_interleave(2)[::2]):
            with pytest.raises(ValueError, match="code"):
                qfast.decode(view, fmt)
