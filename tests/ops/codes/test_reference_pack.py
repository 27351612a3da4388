"""`qref.pack`, against `qfast.pack`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import qfast
import qref
from qfast.conformance.cases.scaled.block_inputs import block_rows

from ...support import strategies
from ...support.helpers import assert_same_bits, normal


def assert_same_parts(x, fmt, *arguments, **options):
    ours = qfast.pack(x, fmt, *arguments, **options)
    reference = qref.pack(x.numpy(), fmt, *arguments, **options)
    for got, expected in (
        (ours.codes(), reference.codes),
        (ours.scales, reference.scales),
        (ours.zero_points, reference.zero_points),
    ):
        assert (got is None) == (expected is None)
        if got is not None:
            np.testing.assert_array_equal(got.numpy(), expected, strict=True)
    assert (ours.tensor_scale is None) == (reference.tensor_scale is None)
    if ours.tensor_scale is not None:
        assert_same_bits(ours.tensor_scale, np.float64(reference.tensor_scale))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "mxint8", "nvfp4", "nvfp4_torchao"])
def test_the_named_formats_with_zero_tiny_and_nan_blocks(name, dtype):
    for x in block_rows(qref.get_format(name), dtype, 0):
        assert_same_parts(x[-12:], name)


@settings(max_examples=60)
@given(strategies.scaled_formats().filter(lambda fmt: max(fmt.bits, fmt.scale.bits) <= 32))
def test_any_scaled_format(fmt):
    assert_same_parts(normal(5, 7), fmt, "stochastic", seed=3, axis=0)


@pytest.mark.parametrize(
    ("fmt", "options"),
    [
        ("scaled(uint4,16,scale=bfloat16,rule=minmax)", {}),
        ("scaled(int4,32,scale=e4m3,rule=minmax)", {}),
        ("scaled(fixed(12,3),(2,5),scale=float32,rule=minmax,search=[1,0.9])", {}),
        ("scaled(int4,32,scale=e4m3,rule=symmetric)", {}),
        ("scaled(e2m1,32,search=[1,2])", {}),
        ("nvfp4_4over6", {}),
        ("nvfp4", {"tensor_scale": 0.0007}),
        ("nvfp4_torchao", {"tensor_scale": 0.03}),
    ],
)
def test_zero_points_searches_and_given_tensor_scales(backend, fmt, options):
    """Some have the shape and the sizes that are packed in one pass."""
    x = normal(4, 64)
    x[1], x[2, :32] = 0, x[2, :32].abs()
    assert_same_parts(x, fmt, **options)
    x[3, 5], x[3, 40] = torch.nan, -torch.inf
    assert_same_parts(x, fmt, **options)


def test_unscaled_formats_and_given_scales():
    assert_same_parts(normal(3, 4), "posit(9,1)", "to_odd")
    assert_same_parts(normal(3, 4), "uint4", scale=0.25, zero_point=3)
    assert_same_parts(normal(3, 4), "uint4", scale=normal(2, 4).exp(), block=2, axis=0)


def test_a_worked_block():
    packed = qref.pack([12, -1.1, 0.4], "mxfp4")
    assert (packed.codes.tolist(), packed.scales.tolist()) == ([7, 9, 0], [128])


def test_a_nan_with_no_code_is_refused():
    with pytest.raises(ValueError, match="no code for NaN"):
        qref.pack([np.inf], qref.Scaled("e2m1", 2, scale="uint8", rule="absmax"))
