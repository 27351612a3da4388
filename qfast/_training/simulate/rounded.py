"""Remembers the weights that were rounded in place, to warn before they are rounded again.

A second rounding finds its scales from the rounded values. Where those differ from the first
scales, it adds a second error, which can be more than all that GPTQ gained.
"""

import warnings
from collections.abc import Container, Mapping

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakTensorKeyDictionary

from qfast._torch import version_of
from qfast._training.text_table import printable
from qref._formats import STOCHASTIC_MODES, Scaled

from ..casts.cast import Cast
from .operands.layout import Dims, round_operand
from .policies.rules import Rule

_WOULD_MOVE = WeakTensorKeyDictionary()  # each parameter's version and cast


@torch.no_grad()
def note_rounded(parameter: Tensor, cast: Cast | None, operand: Tensor, dims: Dims | None) -> None:
    """`operand` is a part of `parameter`, which has all been written."""
    if cast is None or dims is None or not isinstance(cast.fmt, Scaled):
        return
    # Trying a stochastic cast would take draws from the caller's generator.
    if cast.rounding in STOCHASTIC_MODES or (round_operand(cast, operand, dims) != operand).any():
        _WOULD_MOVE[parameter] = version_of(parameter), cast


def warn_if_rounded(
    model: Module, matched: Mapping[Module, Rule], advice: str, exempt: Container[Tensor] = ()
) -> None:
    if not _WOULD_MOVE:
        return
    names = [
        name
        for prefix, module in model.named_modules()
        if module in matched and (policy := matched[module].policy) is not None
        for name, p in module.named_parameters(prefix, recurse=False)
        if p in _WOULD_MOVE and _WOULD_MOVE[p] == (version_of(p), policy.weight)
        if p not in exempt
    ]
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        warnings.warn(
            f"gptq or round_weights has already rounded {printable(names[0])}{more}. Rounding "
            f"again finds other scales, and adds a second error. {advice}",
            stacklevel=3,
        )
