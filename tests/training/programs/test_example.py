"""examples/conjugate_gradients.py, against the same recurrence in fractions."""

from fractions import Fraction

import conjugate_gradients as example
import pytest

import qfast
import qref


def by_hand(a, b, steps, fmt):
    def rounded(x):
        return Fraction(float(qref.quantize(x, fmt)))

    def dot(u, v):
        total = Fraction(0)
        for left, right in zip(u, v, strict=True):
            total = rounded(total + left * right) if left else total
        return total

    def plus(u, factor, v):
        return [rounded(left + rounded(factor * right)) for left, right in zip(u, v, strict=True)]

    x, r, p = [0] * len(b), b, b
    for _ in range(steps):
        q = [dot(row, p) for row in a]
        squared = dot(r, r)
        alpha = rounded(squared / dot(p, q))
        x, r = plus(x, alpha, p), plus(r, -alpha, q)
        p = plus(r, rounded(dot(r, r) / squared), p)
    return x


@pytest.mark.parametrize(
    "fmt", [*example.FORMATS[:3], pytest.param("takum16", marks=pytest.mark.slow)]
)
def test_each_iterate_has_the_reference_bits(fmt):
    a, b = example.problem(4)
    with qfast.arithmetic(fmt) as block:
        last = example.conjugate_gradients(a, b, 6)[6]
    rows = [list(map(Fraction, row)) for row in [*a.tolist(), b.tolist()]]
    assert last.tolist() == by_hand(rows[:-1], rows[-1], 6, fmt)
    assert not (block.coverage().at_end)
    assert not (block.coverage().left_out)


@pytest.mark.slow
def test_the_residuals_level_off_by_precision(tmp_path):
    pytest.importorskip("matplotlib")
    curves = example.main(["--side", "6", "--steps", "24", "--output", str(tmp_path / "plot.png")])
    assert len({tuple(curve) for curve in curves.values()}) == 8
    for rounding in example.ROUNDINGS:
        last = {fmt: curves[fmt, rounding][-1] for fmt in example.FORMATS}
        assert 0.1 > last.pop("bfloat16") > 2 * max(last.values()) > 1e-4
    assert (tmp_path / "plot.png").exists()
