"""Solves a linear system by conjugate gradients in four 16-bit formats, and plots the residuals."""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from training import positive

import qfast

FORMATS = ("float16", "bfloat16", "posit16", "takum16")
ROUNDINGS = {"nearest_even": "-", "stochastic": "--"}  # and the style of each one's lines


def problem(side: int) -> tuple[Tensor, Tensor]:
    """Poisson's equation on a square grid. Every format holds these entries exactly."""
    eye = torch.eye(side, dtype=torch.float64)
    beside = torch.ones(side - 1, dtype=torch.float64)
    line = 2 * eye - beside.diag(1) - beside.diag(-1)
    source = torch.randint(-8, 9, (side * side,), generator=torch.Generator().manual_seed(0))
    return torch.kron(line, eye) + torch.kron(eye, line), source.double() / 8


def conjugate_gradients(a: Tensor, b: Tensor, steps: int) -> list[Tensor]:
    """Each iterate. This is plain torch code, which knows nothing of formats."""
    x, r, p = torch.zeros_like(b), b, b
    squared, iterates = r @ r, [x]
    for _ in range(steps):
        q = a @ p
        curvature = p @ q
        if not (squared > 0 and curvature > 0):  # the recurrence has underflowed
            break
        alpha = squared / curvature
        x, r = x + alpha * p, r - alpha * q
        previous, squared = squared, r @ r
        p = r + squared / previous * p
        iterates.append(x)
    return iterates


def residuals(a: Tensor, b: Tensor, steps: int, cast: qfast.Cast) -> list[float]:
    """|b - a x| / |b| for each iterate, measured in float64."""
    with qfast.arithmetic(cast):
        iterates = conjugate_gradients(a, b, steps)
    return [((b - a @ x).norm() / b.norm()).item() for x in iterates]


def main(argv: list[str] | None = None) -> dict[tuple[str, str], list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("conjugate_gradients.png"))
    parser.add_argument("--side", type=positive, default=16, help="grid points along each side")
    parser.add_argument("--steps", type=positive, default=60)
    arguments = parser.parse_args(argv)
    if arguments.side > 64:
        parser.error("--side is at most 64, since the matrix is dense")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise SystemExit("the plot needs matplotlib: pip install '.[examples]'") from None

    torch.manual_seed(0)
    a, b = problem(arguments.side)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="|b - Ax| / |b|", yscale="log")
    results = {}
    print(f"{'format':10}{'rounding':14}{'steps':>6}{'last residual':>15}")
    for color, fmt in enumerate(FORMATS):
        for rounding, style in ROUNDINGS.items():
            curve = residuals(a, b, arguments.steps, qfast.Cast(fmt, rounding))
            results[fmt, rounding] = curve
            print(f"{fmt:10}{rounding:14}{len(curve) - 1:6}{curve[-1]:15.1e}")
            axes.plot(curve, style, color=f"C{color}", label=f"{fmt}, {rounding}")
    axes.legend(ncols=2, fontsize="small")
    try:
        figure.savefig(arguments.output)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot write {arguments.output}: {error}") from None
    return results


if __name__ == "__main__":
    main()
