"""torch's casts from float32, float16 and bfloat16. It would round a float64 twice."""

from collections.abc import Iterator

import torch

from qref import Float

from ..results import Comparison
from ..selection import Selection
from ..suite import Suite
from .common import compare_codes, compare_rounding, names_of


def comparisons(suite: Suite, selection: Selection) -> Iterator[Comparison]:
    for name in names_of(suite.fmt) if isinstance(suite.fmt, Float) else ():
        if dtype := getattr(torch, name, None):
            yield from _compare_type(suite, selection, dtype)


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
                lambda question: question.x.to(dtype).double().numpy(),
                dtype=torch.float64,
            )
