"""Checks the options of a call and derives its kernel, once for each combination."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from qref._formats import (
    STOCHASTIC_MODES,
    Scaled,
    check_overflow,
    check_random_bits,
    check_rounding,
    check_scaling,
)

from ._backends import chosen_backend, default_backend
from ._constants import Options
from ._dtypes import DType, get_format, kernel_dtype
from ._loader import native
from ._plan import Task, make_plan


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    options: Options
    output: DType
    stochastic: bool
    elementwise: bool  # no scale is involved
    carrier: torch.dtype  # of the scales that the kernel takes
    backend: str
    kernel: "native.Kernel"


def task_for(scale: object, zero_point: object) -> Task | None:
    if scale is None and zero_point is None:
        return None
    return Task(scale=True, zero_point=zero_point is not None)


def prepare(
    fmt: Any,
    rounding: Any,
    overflow: Any,
    random_bits: Any,
    source: Any,
    output: Any,
    task: Task | None = None,
) -> Call:
    """`source` and `output` are dtypes of torch or NumPy."""
    backend = chosen_backend.get()
    try:
        return _cached(backend, fmt, rounding, overflow, random_bits, source, output, task)
    except TypeError:
        pass
    # An argument that cannot be hashed gets the error that names it.
    return _derive(backend, fmt, rounding, overflow, random_bits, source, output, task)


def _derive(
    backend: str | None,
    fmt: Any,
    rounding: Any,
    overflow: Any,
    random_bits: Any,
    source: Any,
    output: Any,
    task: Task | None,
) -> Call:
    fmt, task = get_format(fmt), task or Task()
    rounding = check_rounding(rounding)
    options = Options(fmt, rounding, check_overflow(overflow, fmt), check_random_bits(random_bits))
    check_scaling(fmt, task.scale, task.zero_point)
    source, output = kernel_dtype("the input's dtype", source), kernel_dtype("dtype", output)
    backend = backend or default_backend()
    plan = make_plan(options, source, output, task)
    elementwise = not task.scale and not isinstance(fmt, Scaled)
    carrier, kernel = getattr(torch, plan.carrier.name), native.Kernel(backend, plan.data)
    return Call(
        options, output, rounding in STOCHASTIC_MODES, elementwise, carrier, backend, kernel
    )


# Typed, or random_bits=True would find the entry of random_bits=1. A kernel holds its table, which
# can take megabytes.
_cached = lru_cache(maxsize=512, typed=True)(_derive)
