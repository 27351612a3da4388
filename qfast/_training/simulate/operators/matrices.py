"""The handlers of matrix products, under each of their names. A result of None changes nothing."""

import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qfast._torch import ragged_dim

from ..frames.attachment import assignment_of, attachment_of
from ..frames.site import Roles, Site, is_dense_float
from ..operands import jagged
from ..operands.contraction import (
    Labels,
    contraction,
    einsum_labels,
    linear_geometry,
    matmul_labels,
    tensordot_labels,
    vecdot_labels,
)
from . import attention, experts
from .arithmetic import note_unknown

Native = Callable[..., Tensor]

# torch names the operands differently in each function. Taking keywords in this order, and then any
# others, gives the positional order for all of them.
_FIRST_NAMES = ("input", "mat_a", "mat", "mat1", "batch1", "vec1", "mat2", "mat_b", "weight")

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


def _operands(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    names = [name for name in _FIRST_NAMES if name in kwargs]
    return [*args, *[kwargs[name] for name in names + [x for x in kwargs if x not in names]]]


def _plain(function: Native) -> Native:
    return lambda a, b, _: function(a, b)


def _pair(
    site: Site,
    native: Native | None,
    a: Tensor,
    b: Tensor,
    labels: list[Labels],
    bias: Tensor | None = None,
    roles: Roles | None = None,
    stacks: bool = True,
) -> Tensor | None:
    """`stacks` says whether a weight's leading dimensions number its matrices."""
    roles = roles or site.roles(a, b)
    op = site.op_for(roles)
    if not (is_dense_float(a) and is_dense_float(b)):
        site.cannot_round("its operands are not dense and real", op)
        return None
    policy = site.frame.policy
    if policy is not None and policy._attention is not None:
        if site.frame.projection is not None and site.covers("attention"):
            return attention.in_multi_head(site, policy._attention, a, b)
        if op == "matmul":
            attention.look_for_written_out(site, a, b, labels)
    if stacks and op == "linear" and (b if roles[1] == "weight" else a).ndim > 2:
        return experts.stacked_product(site, native, [a, b], labels, bias, roles)
    geometry = contraction(a, b, labels)
    native = geometry.multiply if native is None else native
    return site.product(op, geometry, native, a, b, bias, roles)


def linear(site: Site, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    # nn.MultiheadAttention applies its last layer's weight itself.
    layer = (
        getattr(site.frame.module, "out_proj", None) if site.frame.projection is weight else None
    )
    if layer is not None:
        site.frame = site.frame.inside(layer, assignment_of(layer) or site.frame.assignment)
        site.frame.listen(attachment_of(layer))
    x = input.values() if input.is_nested and jagged.has_dense_rows(input) else input
    geometry, roles = linear_geometry(x.ndim, weight.ndim), site.layer_roles(input, weight)
    y = site.product("linear", geometry, functional.linear, x, weight, bias, roles)
    return y if y is None or x is input else jagged.from_values(y, input)


def matmul(site: Site, *args: Any, **kwargs: Any) -> Tensor | None:
    a, b = _operands(args, kwargs)
    if site.function == "__rmatmul__":
        a, b = b, a
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.ndim and b.ndim):
        return None
    roles = site.roles(a, b)
    if a.is_nested and jagged.is_jagged(a):
        return _jagged_matmul(site, a, b, roles)
    return _matmul(site, a, b, roles)


def _matmul(site: Site, a: Tensor, b: Tensor, roles: Roles) -> Any:
    return _pair(site, _plain(torch.matmul), a, b, matmul_labels(a, b), None, roles)


def _jagged_matmul(site: Site, a: Tensor, b: Tensor, roles: Roles) -> Tensor | None:
    if jagged.has_dense_rows(a) and b.ndim == 2 and not b.is_nested:
        y = _matmul(site, a.values(), b, roles)
        return None if y is None else jagged.from_values(y, a)
    if site.policy_for(site.op_for(roles), site.matrices()) is None:
        return None
    if a.ndim != b.ndim or (b.is_nested and not jagged.is_jagged(b)):
        return site.unsupported("qfast cannot split it into one product for each sequence")
    pairs = zip(jagged.sequences(a), jagged.sequences(b) if b.is_nested else b, strict=True)
    parts = [_matmul(site, x, y, roles) for x, y in pairs]
    sums_over_sequences = ragged_dim(a) == a.ndim - 1
    return torch.stack(parts) if sums_over_sequences else jagged.from_sequences(parts, a)


def grouped(site: Site, *args: Any, offs: Any = None, bias: Any = None, **kwargs: Any) -> Any:
    operands = _operands(args, kwargs)
    return experts.grouped(site, *(operands + [offs, bias][len(operands) - 2 :])[:4])


def add_product(site: Site, *args: Any, beta: Any = 1, alpha: Any = 1, **kwargs: Any) -> Any:
    """addmm and its kin. An addend that is added unscaled to a product with a weight is a bias."""
    *before, a, b = _operands(args, kwargs)
    if len(before) > 1:  # the deprecated order (beta, addend, alpha). A method's addend is first
        first = 0 if isinstance(before[0], Tensor) and before[0].ndim else 1
        beta, alpha = [*before[:first], *before[first + 1 :], alpha][:2]
        before = [before[first]]
    (addend,), name = before, site.function.rstrip("_")
    labels = {
        "addbmm": [["b", "m", "k"], ["b", "k", "n"], ["m", "n"]],
        "addr": [["m"], ["n"], ["m", "n"]],
    }.get(name) or matmul_labels(a, b)
    roles = site.roles(a, b)
    if (alpha == beta == 1 and "weight" in roles) or not site.covers(site.op_for(roles)):
        function = partial(getattr(torch, name), beta=beta, alpha=alpha)
        y = _pair(site, partial(_with_addend_first, function), a, b, labels, addend)
    else:
        y = _pair(site, None, a, b, labels)
        if y is not None:
            y = y * alpha if beta == 0 else torch.add(addend * beta, y, alpha=alpha).to(y.dtype)
    return addend.copy_(y) if y is not None and site.function.endswith("_") else y


def _with_addend_first(function: Native, a: Tensor, b: Tensor, addend: Tensor) -> Tensor:
    return function(addend, a, b)


def outer(site: Site, *args: Any, **kwargs: Any) -> Tensor | None:
    a, b = _operands(args, kwargs)
    return _pair(site, _plain(torch.outer), a, b, [["m"], ["n"], ["m", "n"]])


def inner(site: Site, input: Tensor, other: Tensor) -> Tensor | None:
    if not (input.ndim and other.ndim):
        return note_unknown(site, site.no_product())
    labels = tensordot_labels(input, other, [-1], [-1])
    return _pair(site, _plain(torch.inner), input, other, labels, stacks=False)


def vecdot(site: Site, input: Tensor, y: Tensor, dim: int = -1) -> Tensor | None:
    a, b, labels = input, y, vecdot_labels(input, y, dim)
    summed = [label for label in labels[0] if label in labels[1] and label not in labels[2]]
    if not summed or a.shape[labels[0].index(summed[0])] != b.shape[labels[1].index(summed[0])]:
        return site.unsupported("it broadcasts along the dimension that it sums over")
    native = _plain(partial(torch.linalg.vecdot, dim=dim))
    return _pair(site, native, a, b, labels, stacks=False)


def tensordot(site: Site, *args: Any, **kwargs: Any) -> Tensor | None:
    named = [kwargs.pop(name) for name in ("dims", "dims_self", "dims_other") if name in kwargs]
    a, b, *given = _operands(args, kwargs) + named
    dims = given if len(given) == 2 else given[0] if given else 2
    if isinstance(dims, Tensor):
        dims = dims.tolist() if dims.numel() > 1 else int(dims)
    of_a, of_b = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    native = _plain(partial(torch.tensordot, dims=(list(of_a), list(of_b))))
    return _pair(site, native, a, b, tensordot_labels(a, b, list(of_a), list(of_b)), stacks=False)


def einsum(site: Site, equation: Any, *operands: Any, **kwargs: Any) -> Any:
    if isinstance(equation, Tensor):  # the sublist form, which the compiler does not convert
        text = ",".join([_term(each) for each in operands[::2]])
        text += "" if len(operands) % 2 else f"->{_term(operands[-1])}"
        return einsum(site, text, equation, *operands[1:-1:2])
    given = operands or [kwargs["tensors"]]
    tensors = given[0] if isinstance(given[0], (list, tuple)) else given
    if len(tensors) == 1:
        y = site.no_product()
        return y if y.numel() == tensors[0].numel() else note_unknown(site, y)
    labels = einsum_labels(equation, *tensors) if len(tensors) == 2 else None
    if labels is None:
        return site.unsupported("it is not a plain product of two tensors")
    return _pair(site, _plain(partial(torch.einsum, equation)), tensors[0], tensors[1], labels)


def _term(labels: Sequence[Any]) -> str:
    return "".join(["..." if label is ... else _LETTERS[label] for label in labels])


def chain(site: Site, *args: Any, **kwargs: Any) -> Any:
    given = _operands(args, kwargs)
    tensors = given[0] if isinstance(given[0], (list, tuple)) else given
    if len(tensors) != 2:
        return site.unsupported("torch chooses the order of its products")
    return matmul(site, *tensors)
