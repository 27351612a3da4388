"""Plots the error of a dot product against its length, for four ways to accumulate it."""

import argparse
from pathlib import Path

import torch
from training import positive

import qfast
from qfast import Accumulator

ACCUMULATORS = {
    "float16": Accumulator("float16"),
    "float16, chunks of 64": Accumulator("float16", chunk=64),
    "float16, stochastic": Accumulator("float16", "stochastic"),
    "H100 FP8": qfast.tensor_core("h100", "e4m3"),
}


def errors(length: int, trials: int) -> dict[str, float]:
    """The root mean square of the relative error. Terms are positive, so the sum outgrows them."""
    a, b = (
        qfast.quantize(torch.rand(shape), "e4m3")
        for shape in ((trials, 1, length), (trials, length, 1))
    )
    exact = a.double() @ b.double()
    return {
        name: (qfast.matmul(a, b, how) / exact - 1).square().mean().sqrt().item()
        for name, how in ACCUMULATORS.items()
    }


def main(argv: list[str] | None = None) -> dict[int, dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("sum_error.png"))
    parser.add_argument("--trials", type=positive, default=64, help="dot products of each length")
    arguments = parser.parse_args(argv)
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise SystemExit("the plot needs matplotlib: pip install '.[examples]'") from None

    torch.manual_seed(0)
    results = {1 << n: errors(1 << n, arguments.trials) for n in range(4, 17)}
    print(f"{'length':>8}" + "".join(f"{name:>24}" for name in ACCUMULATORS))
    for length, row in results.items():
        print(f"{length:8}" + "".join(f"{error:24.1e}" for error in row.values()))

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="products in the sum", ylabel="relative error, RMS")
    for name in ACCUMULATORS:
        axes.loglog(
            list(results), [row[name] for row in results.values()], "o-", label=name, markersize=3
        )
    axes.legend()
    try:
        figure.savefig(arguments.output)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot write {arguments.output}: {error}") from None
    return results


if __name__ == "__main__":
    main()
