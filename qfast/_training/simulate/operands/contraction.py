"""Products in which each dimension has a label, as in `einsum`: linear layers and their kin."""

from __future__ import annotations  # the compiler cannot evaluate inner functions' annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .geometry import C, Geometry, Lowered, others
from .layout import Axes, Dims, permutation
from .memo import memoized

Labels = list[str]
AllLabels = tuple[tuple[str, ...], ...]


class _Matrices(NamedTuple):
    """Makes an operand a stack of matrices. `_Lowering` says what a place is."""

    order: Axes  # the permutation that comes first
    runs: list[Axes]  # for each dimension of the stack, the places of the sizes that it merges

    def of(self, x: Tensor, sizes: list[int]) -> Tensor:
        shape = [math.prod([sizes[place] for place in run]) for run in self.runs]
        return (x.permute(self.order) if self.order else x).reshape(shape)


class _Lowering(NamedTuple):
    """How to write one pass as a matrix product. A place is an index into a list of the first
    operand's sizes, then the second's, then a 1."""

    first: int
    second: int
    left: _Matrices
    right: _Matrices
    unmerged: Axes  # the place of each size of the product, once its rows and columns are split
    order: Axes  # the permutation that then gives the result's order
    result: Axes  # the place of each size of the result


@memoized
def _dims(labels: AllLabels, operand: int, made: int) -> Dims:
    own, other, result = labels[operand], labels[3 - operand - made], labels[made]
    summed = [d for d, label in enumerate(own) if label in other and label not in result]
    kept = [d for d, label in enumerate(own) if label not in other]
    return Dims(tuple(summed), tuple(kept))


@memoized
def _lowering(labels: AllLabels, made: int) -> _Lowering:
    result, (first, second) = labels[made], others(made)
    free = [x for x in result if (x in labels[first]) != (x in labels[second])]
    if free and free[0] in labels[second]:  # so that the result needs no transposing
        first, second = second, first
    u, v = labels[first], labels[second]
    batch = [label for label in result if label in u and label in v]
    rows, columns = [x for x in free if x in u], [x for x in free if x in v]
    summed = [label for label in u if label in v and label not in result]
    have, places = batch + rows + columns, {label: i for i, label in enumerate(u + v)}

    def matrices(own: tuple[str, ...], sides: list[Labels]) -> _Matrices:
        used = batch + sides[0] + sides[1]
        order = [own.index(label) for label in used + [x for x in own if x not in used]]
        runs = [[label] for label in batch] + sides
        return _Matrices(permutation(order), [tuple([places[x] for x in run]) for run in runs])

    return _Lowering(
        first,
        second,
        matrices(u, [rows, summed]),
        matrices(v, [summed, columns]),
        tuple([places[label] for label in have]),
        permutation([have.index(label) for label in result if label in have]),
        tuple([places.get(label, -1) for label in result]),
    )


class Contraction(Geometry):
    def __init__(self, labels: Sequence[Sequence[str]]) -> None:
        """`labels` has those of a, b and the result c."""
        self.labels: AllLabels = tuple([tuple(each) for each in labels])

    def description(self) -> tuple[Any, ...]:
        return (self.labels,)

    def dims(self, operand: int, made: int) -> Dims:
        return _dims(self.labels, operand, made)

    def lower(self, made: int, tensors: list[Tensor]) -> Lowered:
        how = _lowering(self.labels, made)
        first, second = tensors[how.first], tensors[how.second]
        sizes = [*first.shape, *second.shape, 1]

        def finish(y: Tensor) -> Tensor:
            if how.order:
                y = y.reshape([sizes[place] for place in how.unmerged]).permute(how.order)
            return y.reshape([sizes[place] for place in how.result])

        return Lowered(how.left.of(first, sizes), how.right.of(second, sizes), how.first, finish)

    def first(self, made: int) -> int:
        return _lowering(self.labels, made).first

    def misalignment(self, operand: int, made: int, tensors: list[Tensor]) -> str | None:
        def summed(i: int) -> Labels:
            return [self.labels[i][d] for d in self.dims(i, made).summed if tensors[i].shape[d] > 1]

        if summed(operand) == summed(self.first(made)):
            return None
        return (
            "the two operands have their summed dimensions in different orders. "
            "Permute one to match the other"
        )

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


@memoized
def linear_geometry(input_ndim: int, weight_ndim: int) -> Contraction:
    tokens, features = _leading(input_ndim - 1), ["out"] * (weight_ndim - 1)
    return Contraction([[*tokens, "in"], [*features, "in"], tokens + features])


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
