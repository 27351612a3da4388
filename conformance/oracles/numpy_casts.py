"""ml_dtypes, and NumPy's own types: the named formats, rounded to nearest even."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from qref import Float

from ..cases.selection import Selection
from ..cases.suite import Suite
from ..expected.results import Comparison
from .common import compare_codes, compare_rounding, names_of


def comparisons(suite: Suite, selection: Selection) -> Iterator[Comparison]:
    for name in names_of(suite.fmt):
        if dtype := getattr(ml_dtypes, name, None) or getattr(np, name, None):
            yield from _compare_type(suite, selection, dtype)


def _compare_type(suite: Suite, selection: Selection, dtype: Any) -> Iterator[Comparison]:
    unsigned = f"u{np.dtype(dtype).itemsize}"
    yield from compare_codes(
        suite,
        selection,
        lambda codes: codes.astype(unsigned).view(dtype).astype(np.float64),
        lambda values: values.astype(dtype).view(unsigned),
    )
    # A cast to an integer type is undefined out of range, so only the floats are asked to round.
    for inputs in suite.full[:2] if isinstance(suite.fmt, Float) else ():
        yield from compare_rounding(
            inputs,
            selection,
            "nearest_even",
            "nan" if suite.fmt.has_nan else "standard",
            lambda case: case.x.numpy().astype(dtype).astype(np.float64),
        )
