"""Values that other libraries have got wrong."""

import math

import pytest
import torch

import qfast

from ..support.helpers import assert_same_bits, normal, reference

INF, NAN = math.inf, math.nan

FLOAT64_CASES = [
    ("e4m3", [-431.99999999999994], [-416]),
    ("bfloat16", [1.0039062500009095], [1.0078125]),
]

FLOAT32_CASES = {
    "rounding comes before overflow": ("e4m3", {}, [464, 465, INF], [448, 448, 448]),
    "NaN on request": ("e4m3", {"overflow": "nan"}, [464, 465, INF], [448, NAN, NAN]),
    "ties to even": ("e4m3", {}, [4.25, 4.75], [4, 5]),
    "carry into the exponent": ("e4m3", {}, [126.24], [128]),
    "the last bit breaks a tie": ("e2m1", {}, [0.25, 0.25 + 2**-25], [0, 0.5]),
    "no -0": ("float8_e4m3fnuz", {}, [-1e-7], [0.0]),
    "top of float16": (
        "float16",
        {},
        [65519, 65520, 70000, INF, -INF, NAN],
        [65504, INF, INF, INF, -INF, NAN],
    ),
    "bottom of float16": (
        "float16",
        {},
        [2**-25, 3 * 2**-26, 3 * 2**-25, -(2**-26)],
        [0, 2**-24, 2**-23, -0.0],
    ),
    "subnormal up to normal": ("e4m3", {}, [15 / 1024], [1 / 64]),
    "identity": ("float(8,23)", {}, [3, -3, 2**-149], [3, -3, 2**-149]),
    "every code finite": ("float(4,3,specials=none)", {}, [10000], [480]),
    "IEEE specials": ("float(4,3)", {"overflow": "saturate"}, [10000], [240]),
    "tiny format": ("float(2,2,specials=none)", {}, [0.2, 0.3, 0.7, 9], [0.25, 0.25, 0.75, 7]),
    "e8m0 underflow": ("e8m0", {}, [2**-128], [2**-127]),
    "width counts the sign": ("fixed(8,8)", {}, [1, 2, -1, -2], [127 / 256, 127 / 256, -0.5, -0.5]),
    "wide fixed point": ("fixed(32,0)", {}, [0.5 + 2**-24, 2**23 + 1], [1, 2**23 + 1]),
    "posit ends": ("posit8", {}, [1e9, 1e-30, -1e-30, 0, INF], [2**24, 2**-24, -(2**-24), 0, NAN]),
    "geometric boundary": ("posit8", {}, [2**22, 2**22 + 0.5], [2**20, 2**24]),
    "geometric boundary, es 1": ("posit(8,1)", {}, [0.000601383], [2**-10]),
    "odd width": ("posit(7,2)", {}, [0.3, 1.1, -3.3, 1000], [0.3125, 1, -3.5, 1024]),
}


def check(x, fmt, options, expected):
    assert_same_bits(reference(x, fmt, **options), expected)
    assert_same_bits(qfast.quantize(x, fmt, **options), expected)


@pytest.mark.parametrize(("fmt", "x", "expected"), FLOAT64_CASES)
def test_float64_is_rounded_once(backend, fmt, x, expected):
    check(torch.tensor(x, dtype=torch.float64), fmt, {}, expected)


@pytest.mark.parametrize("case", FLOAT32_CASES)
def test_float32(backend, case):
    fmt, options, x, expected = FLOAT32_CASES[case]
    check(torch.tensor(x, dtype=torch.float32), fmt, options, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_ieee_formats_equal_torch_casts(backend, dtype):
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-(2**31), 2**31, (1 << 20,), generator=generator).int().view(torch.float32)
    assert_same_bits(qfast.quantize(x, dtype), x.to(dtype))
    sums = normal(4096, dtype=dtype).float() + normal(4096, dtype=dtype, seed=1).float()
    assert_same_bits(qfast.quantize(sums, dtype), sums.to(dtype))


@pytest.mark.parametrize("width", range(2, 33))
def test_every_posit_width_trains(width):
    x = normal(256, 4)
    target = x @ torch.tensor([1.0, -1.0, 1.0, -1.0])
    weight = torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    losses = []
    for _ in range(40):
        loss = (x @ qfast.quantize(weight, qfast.Posit(width)) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 100


RCEIL = "scaled(e4m3,32,rule=rceil)"

SCALED_CASES = {
    "floor clips the largest": ("mxfp8", [957, 1], [896, 1]),
    "rceil does not": (RCEIL, [957, 1], [960, 1]),
    "amax just under a power of two": ("mxfp8", [256 - 2**-16], [224]),
    "amax just over a boundary": (RCEIL, [7168 + 2**-11, 2**-5], [7168, 0]),
    "amax is not rounded first": ("mxfp8", [1.999], [1.75]),
    "a tiny block": ("mxfp8", [2**-120, 0], [2**-120, 0]),
    "blocks end with the row": ("mxfp4", [[1000] * 33, [1] * 33], [[768] * 33, [1] * 33]),
    "NaN spoils one block": ("mxfp8", [NAN] + [1] * 32, [NAN] * 32 + [1]),
    "all zeros": ("nvfp4", [0] * 16, [0] * 16),
    "zeros beside a full block": ("nvfp4", [0] * 16 + [2688] * 16, [0] * 16 + [2688] * 16),
}


@pytest.mark.parametrize("case", SCALED_CASES)
def test_scaled(backend, case):
    fmt, x, expected = SCALED_CASES[case]
    x = torch.tensor(x, dtype=torch.float32)
    check(x, fmt, {}, expected)
    assert_same_bits(qfast.pack(x, fmt).unpack(), expected)
