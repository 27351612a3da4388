"""en_dtypes: HiFloat8's codes, and its rounding, which takes ties away from zero."""

from collections.abc import Iterator

import numpy as np
import torch
from en_dtypes import hifloat8

import qref

from ..cases.inputs import around, element_points, generator_for
from ..cases.selection import Selection
from ..cases.suite import Suite
from ..expected.results import Comparison
from .common import compare_codes


def comparisons(suite: Suite, selection: Selection) -> Iterator[Comparison]:
    fmt = suite.fmt
    if fmt != qref.get_format("hif8"):
        return
    yield from compare_codes(
        suite,
        selection,
        lambda codes: codes.astype(np.uint8).view(hifloat8).astype(np.float64),
        lambda values: values.astype(hifloat8).view(np.uint8),
    )
    if selection.covers("nearest_away", "standard"):
        # It would round a float64 twice.
        random = generator_for(suite.seed, fmt, "en_dtypes")
        x = around(np.abs(element_points(fmt, 256, random)), torch.float32, random, 2048).numpy()
        x64, expected, got = (
            array.astype(np.float64)
            for array in (x, qref.quantize(x, fmt, "nearest_away"), x.astype(hifloat8))
        )
        yield Comparison(fmt, (x64,), expected, got, rounding="nearest_away", detail="float32")
