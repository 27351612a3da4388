"""Trains with each recipe. Writes a table of accuracy and step time, and a plot of the losses."""

import statistics
import sys
from pathlib import Path

import images
import numpy as np
import torch
import training
from recipes import RECIPES
from training import Run

_SMOOTHING = 10  # steps


def table(results: dict[str, list[Run]]) -> str:
    baseline = statistics.median(run.step_seconds for run in results["float32"])
    lines = [
        "| Recipe | Accuracy, mean | Lowest to highest | Step | x float32 |",
        "|---|---|---|---|---|",
    ]
    for name, runs in results.items():
        accuracies = [run.accuracy for run in runs]
        step = statistics.median(run.step_seconds for run in runs)
        lines.append(
            f"| `{name}` | {statistics.mean(accuracies):.1f}% | {min(accuracies):.1f} to "
            f"{max(accuracies):.1f} | {step * 1e3:.1f} ms | {step / baseline:.1f} |"
        )
    return "\n".join(lines) + "\n"


def plot(results: dict[str, list[Run]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training cross-entropy, mean over seeds")
    for index, (name, runs) in enumerate(results.items()):
        losses = np.mean([run.losses for run in runs], axis=0)
        width = min(_SMOOTHING, len(losses))
        smooth = np.convolve(losses, np.full(width, 1 / width), "valid")
        style = f"C{(index - 1) % 10}{'--' if index > 10 else '-'}" if index else "k-"
        axes.plot(np.arange(width, len(losses) + 1), smooth, style, label=name, linewidth=1.2)
    axes.set_ylim(0, 2.6)  # chance is 2.3
    figure.legend(loc="outside right upper")
    figure.savefig(path)


def main(argv: list[str] | None = None) -> dict[str, list[Run]]:
    parser = training.parser(__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=RECIPES,
        default=RECIPES,
        metavar="RECIPE",
        help=", ".join(RECIPES),
    )
    parser.add_argument("--seeds", type=training.positive, default=3)
    parser.add_argument("--output", type=Path, default=Path("recipes-output"), help="a folder")
    arguments = parser.parse_args(argv)
    try:  # now, rather than after the training
        import matplotlib  # noqa: F401

        arguments.output.mkdir(parents=True, exist_ok=True)
    except ImportError:
        raise SystemExit("the plot needs matplotlib: pip install '.[examples]'") from None
    except OSError as error:
        raise SystemExit(f"cannot make the folder {arguments.output}: {error.strerror}") from None
    torch.set_num_threads(arguments.threads)
    data = images.load(arguments.data)

    results: dict[str, list[Run]] = {name: [] for name in ("float32", *arguments.only)}
    for seed in range(arguments.seeds):  # in turn, so that a slow spell touches every recipe
        for name, runs in results.items():
            torch.manual_seed(seed)
            runs.append(RECIPES[name](data, arguments.steps, seed))
            print(f"seed {seed}, {name}: {runs[-1].accuracy:.1f}%", file=sys.stderr)
    print(table(results), end="")
    (arguments.output / "recipes.md").write_text(table(results), "utf-8")
    plot(results, arguments.output / "recipes.png")
    return results


if __name__ == "__main__":
    main()
