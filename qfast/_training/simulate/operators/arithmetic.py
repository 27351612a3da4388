"""Arithmetic that a model writes out. Only a policy that asks for some of it comes here."""

from typing import Any

from torch import Tensor

from ..frames.origins import TERMS, tensors_in
from ..frames.site import Site
from ..policies.arithmetic import AUGMENTED, FILLS, KINDS, only_moves
from ..policies.names import SUMS


def handle_arithmetic(site: Site) -> Any:
    """Makes a call that has no handler of its own, or is a sum."""
    name, args, kwargs = site.function, site.args, site.kwargs
    # A Quantizer's own steps, such as finding a scale, are no part of the model's arithmetic.
    if type(site.frame.module).__module__.startswith("qfast."):
        return site.original()
    if name not in KINDS:
        return note_unknown(site, site.original())
    op = KINDS[name]
    if name in ("max", "min") and ("other" in kwargs or len(tensors_in(args)) == 2):
        op = "elementwise"
    note_terms(site, *args, **kwargs)

    in_place = name in AUGMENTED or (name.endswith("_") and not name.endswith("__"))
    if in_place and args and _is_inexact(args[0]) and site.covers(op):
        # Its backward pass may need the result as it was before the rounding.
        y = site.call(args[0].clone(), *args[1:], **kwargs)
        return args[0].copy_(site.rounded(op, y))

    results = site.original()
    if not isinstance(results, tuple):
        return _finished(site, op, results)
    return type(results)([_finished(site, op, y) for y in results])


def _finished(site: Site, op: str, y: Any) -> Any:
    if not _is_inexact(y):
        return y
    rounded = site.rounded(op, y)
    return rounded if rounded is y or site.kwargs.get("out") is None else y.copy_(rounded)


def note_terms(site: Site, *args: Any, **kwargs: Any) -> None:
    """Records a sum that finishes a product, as in (x * w).sum(-1), as left out."""
    x = args[0] if args else kwargs.get("input")
    if site.function in SUMS and isinstance(x, Tensor) and site.frame.origin(x).kind == TERMS:
        site.cannot_round("it sums a product with a weight that is written out by element")


def note_unknown(site: Site, results: Any) -> Any:
    """Records a call that no handler has rounded, if it computes and the policy has arithmetic."""
    if site.frame.policy is None or not site.frame.policy._has_arithmetic:
        return results
    stem = site.function.strip("_")
    is_exact = only_moves(stem, site.args, site.kwargs) or stem in FILLS
    computes = not (is_exact or stem.startswith("qfast::"))
    if computes and any([_is_inexact(y) for y in tensors_in([results])]):  # noqa: C419
        site.leave_out("other", "it is neither elementwise nor a reduction that qfast knows", ())
    return results


def _is_inexact(x: object) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
