"""Checks the options of a call and derives its kernel, once for each combination."""

from functools import lru_cache
from typing import Any, NamedTuple

from qref._formats import STOCHASTIC_MODES, check_overflow, check_random_bits, check_rounding

from ._backends import chosen_backend, default_backend
from ._constants import Options
from ._dtypes import DType, get_format, kernel_dtype
from ._loader import native
from ._plan import make_plan


class Call(NamedTuple):
    options: Options
    output: DType
    stochastic: bool
    backend: str
    kernel: "native.Kernel"


def prepare(
    fmt: Any, rounding: Any, overflow: Any, random_bits: Any, source: Any, output: Any
) -> Call:
    """`source` and `output` are dtypes of torch or NumPy."""
    backend = chosen_backend.get()
    try:
        return _cached(backend, fmt, rounding, overflow, random_bits, source, output)
    except TypeError:
        pass
    # An argument that cannot be hashed gets the error that names it.
    return _derive(backend, fmt, rounding, overflow, random_bits, source, output)


def check_options(fmt: Any, rounding: Any, overflow: Any, random_bits: Any) -> Options:
    fmt = get_format(fmt)
    return Options(
        fmt, check_rounding(rounding), check_overflow(overflow, fmt), check_random_bits(random_bits)
    )


def _derive(
    backend: str | None,
    fmt: Any,
    rounding: Any,
    overflow: Any,
    random_bits: Any,
    source: Any,
    output: Any,
) -> Call:
    options = check_options(fmt, rounding, overflow, random_bits)
    source, output = kernel_dtype("the input's dtype", source), kernel_dtype("dtype", output)
    backend = backend or default_backend()
    kernel = native.Kernel(backend, make_plan(options, source, output))
    return Call(options, output, options.rounding in STOCHASTIC_MODES, backend, kernel)


# Typed, or random_bits=True would find the entry of random_bits=1.
_cached = lru_cache(maxsize=4096, typed=True)(_derive)
