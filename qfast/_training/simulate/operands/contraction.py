"""Products in which each dimension has a label, as in `einsum`: linear layers and their kin."""

from __future__ import annotations  # the compiler cannot evaluate inner functions' annotations

import math
from typing import Any

from torch import Tensor

from .geometry import C, Geometry, Lowered, others
from .layout import Dims

Labels = list[str]


class Contraction(Geometry):
    def __init__(self, labels: list[Labels]) -> None:
        """`labels` has those of a, b and the result c."""
        self.labels = labels

    def description(self) -> tuple[Any, ...]:
        return (tuple([tuple(each) for each in self.labels]),)

    def dims(self, operand: int, made: int) -> Dims:
        own, other, result = (
            self.labels[operand],
            self.labels[3 - operand - made],
            self.labels[made],
        )
        summed = [d for d, label in enumerate(own) if label in other and label not in result]
        kept = [d for d, label in enumerate(own) if label not in other]
        return Dims(tuple(summed), tuple(kept))

    def lower(self, made: int, tensors: list[Tensor]) -> Lowered:
        result, (first, second) = self.labels[made], others(made)
        free = [x for x in result if (x in self.labels[first]) != (x in self.labels[second])]
        if free and free[0] in self.labels[second]:  # so that the result needs no transposing
            first, second = second, first
        u, v = self.labels[first], self.labels[second]
        size = dict(zip(u + v, [*tensors[first].shape, *tensors[second].shape], strict=True))
        batch = [label for label in result if label in u and label in v]
        rows, columns = [x for x in free if x in u], [x for x in free if x in v]
        summed = [label for label in u if label in v and label not in result]

        def matrices(x: Tensor, own: Labels, runs: list[Labels]) -> Tensor:
            used = batch + runs[0] + runs[1]
            order = [own.index(label) for label in used + [x for x in own if x not in used]]
            sides = [math.prod([size[label] for label in run]) for run in runs]
            return x.permute(order).reshape([size[label] for label in batch] + sides)

        def finish(y: Tensor) -> Tensor:
            have = batch + rows + columns
            y = y.reshape([size[label] for label in have])
            y = y.permute([have.index(label) for label in result if label in have])
            return y.reshape([size.get(label, 1) for label in result])

        left = matrices(tensors[first], u, [rows, summed])
        return Lowered(left, matrices(tensors[second], v, [summed, columns]), first, finish)

    def multiply(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        """The forward pass, where none of torch's functions has these labels."""
        y = self.gradient(C, [a, b]).contiguous()
        return y if bias is None else self.add_bias(y, bias)

    def add_bias(self, y: Tensor, bias: Tensor) -> Tensor:
        return y + bias.to(y.dtype)

    def bias_gradient(self, gradient: Tensor, bias: Tensor) -> Tensor:
        return gradient.sum_to_size(bias.shape)


def contraction(a: Tensor, b: Tensor, labels: list[Labels]) -> Contraction:
    """A dimension that is broadcast takes no part, so it gets a label that nothing else has."""
    sizes = [dict(zip(labels[i], x.shape, strict=True)) for i, x in enumerate((a, b))]

    def own(label: str, i: int) -> str:
        broadcast = sizes[i][label] == 1 and sizes[1 - i].get(label, 1) != 1
        return f"{label} of {i}" if broadcast else label

    return Contraction([*([own(label, i) for label in labels[i]] for i in range(2)), labels[2]])


def _leading(count: int) -> Labels:
    """Labels for batch dimensions, numbered from the right so that they line up as in
    broadcasting."""
    return [f"{count - d}" for d in range(count)]


def linear_labels(x: Tensor, weight: Tensor) -> list[Labels]:
    tokens, features = _leading(x.ndim - 1), ["out"] * (weight.ndim - 1)
    return [[*tokens, "in"], [*features, "in"], tokens + features]


def matmul_labels(a: Tensor, b: Tensor) -> list[Labels]:
    rows, columns = ["m"] * (a.ndim > 1), ["n"] * (b.ndim > 1)
    return [
        [*_leading(a.ndim - 2), *rows, "k"],
        [*_leading(b.ndim - 2), "k", *columns],
        _leading(max(a.ndim, b.ndim) - 2) + rows + columns,
    ]


def tensordot_labels(a: Tensor, b: Tensor, of_a: list[int], of_b: list[int]) -> list[Labels]:
    left, right = [f"a{d}" for d in range(a.ndim)], [f"b{d}" for d in range(b.ndim)]
    for i, j in zip(of_a, of_b, strict=True):
        right[j] = left[i]
    return [left, right, [x for x in left + right if (x in left) != (x in right)]]


def vecdot_labels(a: Tensor, b: Tensor, dim: int) -> list[Labels]:
    every = _leading(max(a.ndim, b.ndim))
    return [_leading(a.ndim), _leading(b.ndim), [x for x in every if x != every[dim]]]


def einsum_labels(equation: str, a: Tensor, b: Tensor) -> list[Labels] | None:
    """None if it takes a diagonal, or sums within one operand."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")

    def expand(term: str, ndim: int) -> Labels:
        before, dots, after = term.partition("...")
        return [*before, *_leading(ndim - len(before + after) if dots else 0), *after]

    terms = inputs.split(",")
    left, right = expand(terms[0], a.ndim), expand(terms[-1], b.ndim)
    batch = _leading(len({label for label in left + right if label.isdigit()}))
    if arrow:
        result = expand(output, len(output.replace("...", "")) + len(batch))
    else:
        result = batch + sorted(
            x for x in left + right if (left + right).count(x) == 1 and x.isalpha()
        )
    diagonal = len(set(left)) < len(left) or len(set(right)) < len(right)
    lone = [x for x in left + right if (x in left) != (x in right) and x not in result]
    return None if diagonal or lone else [left, right, result]
