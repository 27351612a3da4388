"""torch's casts from float32, float16 and bfloat16. It would round a float64 twice."""

from collections.abc import Iterator

import torch

from qref import Fixed, Float

from ..cases.codes import affine_cases
from ..cases.selection import Selection
from ..cases.suite import Suite
from ..expected.results import Comparison
from .common import compare_codes, compare_rounding, names_of


def comparisons(suite: Suite, selection: Selection) -> Iterator[Comparison]:
    for name in names_of(suite.fmt) if isinstance(suite.fmt, Float) else ():
        if dtype := getattr(torch, name, None):
            yield from _compare_type(suite, selection, dtype)
    fmt = suite.fmt
    if isinstance(fmt, Fixed) and fmt.frac_bits == 0 and fmt.width <= 16:
        yield from _compare_fake_quantize(fmt, selection)


def _compare_fake_quantize(fmt: Fixed, selection: Selection) -> Iterator[Comparison]:
    """The operands are each input, its scale and its zero point."""
    for case, expected in affine_cases(fmt, selection):
        x, scale, zero_point = case.x, case.scale, case.zero_point
        call = (case.rounding, case.overflow, x.dtype)
        if (
            scale is None
            or zero_point is None
            or call != ("nearest_even", "standard", torch.float32)
        ):
            continue
        scale = scale.float()
        got = torch.fake_quantize_per_channel_affine(
            x, scale.ravel(), zero_point.ravel().int(), 0, int(fmt.min), int(fmt.max)
        )
        *operands, got64 = (
            t.double().expand_as(x).numpy().ravel() for t in (x, scale, zero_point, got)
        )
        yield Comparison(fmt, tuple(operands), expected.ravel(), got64, "fake_quantize")


def _compare_type(suite: Suite, selection: Selection, dtype: torch.dtype) -> Iterator[Comparison]:
    unsigned = getattr(torch, f"uint{8 * dtype.itemsize}")
    yield from compare_codes(
        suite,
        selection,
        lambda codes: torch.from_numpy(codes).to(unsigned).view(dtype).double().numpy(),
        lambda values: torch.from_numpy(values).to(dtype).view(unsigned).numpy(),
    )
    for inputs in suite.full:
        if inputs.x.dtype != torch.float64:
            yield from compare_rounding(
                inputs,
                selection,
                "nearest_even",
                "nan",
                lambda case: case.x.to(dtype).double().numpy(),
                dtype=torch.float64,
            )
