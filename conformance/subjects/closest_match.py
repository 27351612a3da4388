"""What a subject that fails does match."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from qfast._plan.scaling import rules_with_kernels
from qref import ROUNDING_MODES, Fixed, Float, Format, Posit, Scaled, get_format
from qref._families.floating import FLUSHING, SPECIALS
from qref._formats import STOCHASTIC_MODES, overflow_rules

from .setting import Setting, Trial

_WIDER = ("float16", "bfloat16", *(f"float(8,{bits})" for bits in range(1, 23)))
_PASSES = 3


def closest_settings(trial: Trial, target: Setting) -> tuple[list[Setting], int]:
    """The settings that differ least from the subject's answers, and in how many cases."""

    @cache
    def distance(setting: Setting) -> int:
        return int(np.count_nonzero(~trial.agrees(trial.answers(setting)) & trial.checked))

    modes = [m for m in ROUNDING_MODES if trial.is_stochastic or m not in STOCHASTIC_MODES]

    def options(best: Setting) -> Iterator[Setting]:
        for rounding, overflow in product(modes, overflow_rules(best.fmt)):
            yield best._replace(rounding=rounding, overflow=overflow)

    def formats(best: Setting) -> Iterator[Setting]:
        for fmt in (target.fmt, *_relatives(best.fmt)):
            for overflow in overflow_rules(fmt)[: 1 if isinstance(fmt, Scaled) else None]:
                yield best._replace(fmt=fmt, overflow=overflow)

    def routes(best: Setting) -> Iterator[Setting]:
        return (best._replace(through=through) for through in (None, *map(get_format, _WIDER)))

    # One thing changes at a time, and only for the better.
    best = target
    searches: list[Callable[[Setting], Iterator[Setting]]] = [options, routes, formats]
    for search in searches * _PASSES:
        if distance(best):
            best = min([best, *search(best)], key=distance)
    equals = [other for other in options(best) if not distance(other)]
    return list(dict.fromkeys([best, *equals])), distance(best)


def _relatives(fmt: Format) -> Iterator[Format]:
    """The formats that one is commonly mistaken for."""
    changes: list[dict[str, Any]] = []
    if isinstance(fmt, Float):
        changes = [{"specials": specials} for specials in SPECIALS]
        changes += [{"bias": fmt.bias + step} for step in (-1, 1)]
        changes += [{"subnormals": subnormals} for subnormals in (True, False, *FLUSHING)]
        changes += [{"specials": "fnuz", "bias": None}]
    elif isinstance(fmt, Fixed):
        changes = [{"symmetric": not fmt.symmetric}, {"signed": not fmt.signed}]
    elif isinstance(fmt, Posit):
        changes = [{"es": es} for es in range(5)]
    elif isinstance(fmt, Scaled):
        changes = [{"rule": rule} for rule in rules_with_kernels()]
        changes += [{"search": search} for search in (None, fmt.search[::-1])] if fmt.search else []
    for change in changes:
        try:
            yield replace(fmt, **change)
        except ValueError:  # there is no such format
            continue
