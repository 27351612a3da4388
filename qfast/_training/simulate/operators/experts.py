"""Products with a stack of weight matrices, as in a mixture of experts. Each is rounded alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..frames.site import Roles, Site, is_dense_float
from ..operands.contraction import Contraction, Labels, contraction
from ..operands.geometry import A, B, C

_MATRICES = Contraction([["m", "k"], ["k", "n"], ["m", "n"]])


def stacked_product(
    site: Site,
    native: Callable[..., Tensor] | None,
    tensors: list[Tensor],
    labels: list[Labels],
    bias: Tensor | None,
    roles: Roles,
) -> Tensor | None:
    """A linear product whose weight has more than two dimensions."""
    w = B if roles[B] == "weight" else A
    weight, x, own = tensors[w], tensors[1 - w], list(labels[1 - w])
    # A dimension that is only expanded holds one matrix many times.
    sizes = {
        label: weight.shape[d]
        for d, label in enumerate(labels[w])
        if label in labels[C] and weight.shape[d] > 1 and weight.stride(d) != 0
    }
    # An input that all experts share goes to each, so that no pass has a block across two.
    for label in labels[w][:-2] if site.covers("linear") else ():
        if label in sizes and (label not in own or x.shape[own.index(label)] == 1):
            x, own = (x, own) if label in own else (x[None], [label, *own])
            x = x.expand([sizes[label] if each == label else -1 for each in own])
    shared = x is not tensors[1 - w]
    tensors = [x, weight] if w == B else [weight, x]
    labels = [own if i == 1 - w else labels[i] for i in (A, B, C)]

    policy, listener = site.frame.policy, site.listener
    apart = site.covers("linear") and (
        (policy is not None and policy._has_tensor_scale())
        or (listener is not None and listener.has_tensor_scale)
    )
    stacks = [label for label in sizes if label in own] if apart else []
    return _each(site, None if shared or stacks else native, tensors, labels, bias, roles, stacks)


def _each(
    site: Site,
    native: Callable[..., Tensor] | None,
    tensors: list[Tensor],
    labels: list[Labels],
    bias: Tensor | None,
    roles: Roles,
    stacks: Labels,
) -> Any:
    """One product for each index of the dimensions in `stacks`."""
    if not stacks:
        geometry = contraction(tensors[A], tensors[B], labels)
        native = geometry.multiply if native is None else native
        return site.product("linear", geometry, native, tensors[A], tensors[B], bias, roles)
    dims = [each.index(stacks[0]) for each in labels]
    rest = [[label for label in each if label != stacks[0]] for each in labels]
    left, right = [site.parts(tensors[i], torch.unbind, dims[i]) for i in (A, B)]
    biases: Any = [None] * len(left)
    if bias is not None:
        bias = bias.reshape([1] * (len(labels[C]) - bias.ndim) + list(bias.shape))
        biases = bias.expand([len(left) if d == dims[C] else -1 for d in range(bias.ndim)])
        biases = biases.unbind(dims[C])
    results = [
        _each(site, None, [left[i], right[i]], rest, biases[i], roles, stacks[1:])
        for i in range(len(left))
    ]
    return torch.stack(results, dims[C])


def grouped(
    site: Site, a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Tensor | None = None
) -> Tensor | None:
    """`grouped_mm`. `offs` has the end of each group, in an operand that is not a stack."""
    count = len(a) if a.ndim == 3 else len(b) if b.ndim == 3 else 0 if offs is None else len(offs)
    fits = {a.ndim, b.ndim} <= {2, 3} and (offs is None) == (a.ndim == b.ndim == 3)
    if not (fits and count and is_dense_float(a) and is_dense_float(b)) or bias is not None:
        return None
    if offs is not None and offs.shape != (count,):
        return None
    roles = site.roles(a, b)
    op = site.op_for(roles)
    if not site.covers(op):  # a listener sees the call as it is, which keeps its bits
        of_a, of_b = ["e", "m", "k"][-a.ndim :], ["e", "k", "n"][-b.ndim :]
        whole = Contraction([of_a, of_b, ["e", "m", "n"][a.ndim != b.ndim :]])
        return site.product(op, whole, lambda a, b, _: site.call(a, b, offs), a, b, None, roles)

    ends = [] if offs is None else offs.tolist()
    left = site.parts(a, _groups, ends, 0 if b.ndim == 3 else 1)
    right = site.parts(b, _groups, ends, 1 if a.ndim == 3 else 0)
    results: list[Any] = []
    for x, y in zip(left, right, strict=True):
        # An expert that has no tokens is not rounded, except the first, which links the result to
        # autograd's graph.
        if results and not torch.compiler.is_compiling() and 0 in (*x.shape, *y.shape):
            results.append(results[0].new_zeros(len(x), y.shape[1]))
        else:
            results.append(site.product(op, _MATRICES, _MATRICES.multiply, x, y, None, roles))
    if a.ndim == b.ndim:
        return torch.stack(results)
    # What lies past the last group is zero, where torch leaves it undefined.
    dim, shape = 0 if b.ndim == 3 else 1, [a.shape[-2], b.shape[-1]]
    shape[dim] -= ends[-1]
    return torch.cat([*results, results[0].new_zeros(shape)], dim)


def _groups(x: Tensor, ends: list[int], dim: int) -> tuple[Tensor, ...]:
    if x.ndim == 3:
        return x.unbind()
    lengths = [end - start for start, end in zip([0, *ends], [*ends, x.shape[dim]], strict=True)]
    return x.split(lengths, dim)[:-1]
