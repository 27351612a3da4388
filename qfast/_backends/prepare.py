"""Checks the options of a call and derives its kernel, once for each combination."""

from functools import lru_cache
from typing import Any

import torch

from qref._formats import (
    FORGETTERS,
    Scaled,
    check_overflow,
    check_random_bits,
    check_rounding,
    check_scaling,
)

from .._plan.dtypes import FLOAT64, get_format, kernel_dtype
from .._plan.plan import Plan, Task, make_plan
from .._plan.rounding import Options
from .._plan.scaling import Rule
from .call import Call
from .choice import CPU, backend_for, chosen_backend
from .cpu import CpuCall
from .cuda import CudaCall
from .own_scales import OwnScalesCall
from .portable.call import PortableCall

_CLASSES: dict[str, type[Call]] = {"cuda": CudaCall, "portable": PortableCall}
_SCALING, _SHIFTING = Task(scale=True), Task(scale=True, zero_point=True)


def task_for(scale: object, zero_point: object) -> Task | None:
    if scale is None and zero_point is None:
        return None
    return _SCALING if zero_point is None else _SHIFTING


def prepare(
    fmt: Any,
    rounding: Any,
    overflow: Any,
    random_bits: Any,
    source: Any,
    output: Any,
    task: Task | None = None,
    device: torch.device = CPU,
) -> Call:
    """`source` and `output` are dtypes of torch or NumPy."""
    chosen = chosen_backend.get()
    try:
        return _cached(chosen, device, fmt, rounding, overflow, random_bits, source, output, task)
    except TypeError:
        pass
    # An argument that cannot be hashed gets the error that names it.
    return _derive(chosen, device, fmt, rounding, overflow, random_bits, source, output, task)


def checked_plan(
    fmt: Any,
    rounding: Any,
    overflow: Any,
    random_bits: Any,
    source: Any,
    output: Any,
    task: Task | None,
) -> tuple[Options, Plan]:
    """The part of `prepare` that touches no backend and no device."""
    fmt, task = get_format(fmt), task or Task()
    rounding = check_rounding(rounding)
    options = Options(fmt, rounding, check_overflow(overflow, fmt), check_random_bits(random_bits))
    check_scaling(fmt, task.scale, task.zero_point)
    source, output = kernel_dtype("the input's dtype", source), kernel_dtype("dtype", output)
    return options, make_plan(options, source, output, task)


def _derive(chosen: str | None, device: torch.device, *arguments: Any) -> Call:
    backend = backend_for(device, chosen)
    kind, task = _CLASSES.get(backend, CpuCall), arguments[-1]
    if task and (task.reads_codes or task.writes_codes) and kind is CpuCall:
        arguments = (*arguments[:-1], task._replace(narrow_codes=True))
    call = kind(*checked_plan(*arguments), backend, device)
    fmt, plan = call.options.fmt, call.plan
    if not isinstance(fmt, Scaled) or plan.scaling.rule != Rule.given or plan.input_code_bytes:
        return call
    precision = torch.float64 if plan.input == FLOAT64 else torch.float32
    options = (fmt.scale, "nearest_even", "saturate", 32, precision, precision, None)
    return OwnScalesCall(call, _derive(chosen, device, *options), fmt)


# Typed, or random_bits=True would find the entry of random_bits=1. A kernel holds its table, which
# can take megabytes.
_cached = lru_cache(maxsize=512, typed=True)(_derive)
FORGETTERS.extend([_cached.cache_clear, make_plan.cache_clear])
