"""Trains a small convolutional network in float32, and then in 8-bit floating point."""

import images
import torch
import training

import qfast


def in_fp8(model: torch.nn.Module) -> torch.optim.Optimizer:
    qfast.simulate(model, qfast.Policy(output="e5m2", grad_output="e5m2"))
    wide = qfast.Cast("float(6,9)", "stochastic")
    return qfast.optim.QuantizedOptimizer(
        training.sgd(model), weight="e5m2", grad="e5m2", state=wide, master=wide, loss_scale=1000
    )


def main(argv: list[str] | None = None) -> dict[str, training.Run]:
    parser = training.parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", help="a file for the histograms of one more step")
    arguments = parser.parse_args(argv)
    torch.set_num_threads(arguments.threads)
    data, runs = images.load(arguments.data), {}
    for name, optimizer_for in (("float32", training.sgd), ("fp8", in_fp8)):
        torch.manual_seed(arguments.seed)
        model = training.network(data)
        optimizer = optimizer_for(model)
        run = runs[name] = training.train(model, optimizer, data, arguments.steps, arguments.seed)
        print(f"{name:8} accuracy {run.accuracy:.1f}%, {run.step_seconds * 1e3:.1f} ms a step")

    if arguments.plot:
        with qfast.observe(model, candidates=["e4m3"]) as stats:
            x, labels = data.train_images[: training.BATCH], data.train_labels[: training.BATCH]
            (1000 * torch.nn.functional.cross_entropy(model(x), labels)).backward()
        print(stats)
        stats.plot(arguments.plot, roles="*output")
    return runs


if __name__ == "__main__":
    main()
