"""Compresses a Hugging Face language model to a budget of bits, and plots what that costs.

For each budget it gives each layer MXFP4 or MXFP6, rounds the weights with GPTQ, saves them, and
loads them back in transformers. The plot has each format alone beside those.
"""

import argparse
import copy
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from perplexity import except_head, perplexity, read_text
from torch import Tensor
from training import positive

import qfast
from qfast import Policy

FORMATS = ("mxfp4", "mxfp6_e2m3")
NEEDS = ("transformers", "compressed_tensors", "accelerate", "safetensors", "matplotlib")


class Point(NamedTuple):
    """One choice of formats, with its perplexity under each way to round."""

    name: str
    bits: float
    nearest: float
    gptq: float


def loss(model: Any, batch: dict[str, Any]) -> Tensor:
    return model(**batch, labels=batch["input_ids"]).loss


def measure(
    name: str, model: Any, policies: Any, batches: list[Any], windows: list[Tensor], folder: Any
) -> Point:
    """With a `folder`, GPTQ's result is saved there, and measured as transformers loads it."""
    bits = qfast.bits_per_weight(model, policies, batches[0])
    with qfast.simulate(model, policies, cache_weights=True):
        nearest = perplexity(model, windows)
    rounded = copy.deepcopy(model)
    packed = qfast.gptq(rounded, policies, batches)
    if folder is not None:
        qfast.save_model(rounded.bfloat16(), policies, folder, packed=packed)
        rounded = reloaded(folder, rounded, batches[0])
    return Point(name, bits, nearest, perplexity(rounded, windows))


@torch.no_grad()
def reloaded(folder: Path, saved: Any, batch: dict[str, Any]) -> Any:
    """The model as transformers loads it, in float32. Each weight must be as it was saved."""
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model.to(saved.device).eval()(batch["input_ids"][:, :2])  # the first call unpacks the weights
    found = model.state_dict()
    for name, weight in saved.state_dict().items():
        if name not in found or not torch.equal(found[name], weight):
            raise SystemExit(f"transformers loaded another {name} than was saved in {folder}")
    return torch.nn.Module.float(model)  # transformers refuses this once a model was packed


def plot(exact: float, uniform: list[Point], mixed: list[Point], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="bits a weight, scales included", ylabel="perplexity")
    axes.set_title(title, parse_math=False)
    axes.axhline(exact, color="gray", linestyle=":", label="not rounded")
    for field, how, color in (("nearest", "to nearest", "C0"), ("gptq", "GPTQ", "C1")):
        for points, what, style in ((uniform, "one format", "s--"), (mixed, "searched", "o-")):
            x, y = [p.bits for p in points], [getattr(p, field) for p in points]
            axes.plot(x, y, style, color=color, label=f"{what}, {how}")
    for point in uniform:
        place = (point.bits, point.nearest)
        axes.annotate(point.name, place, (0, 7), textcoords="offset points", ha="center")
    axes.margins(0.1)
    axes.legend()
    figure.savefig(path)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a name on the hub, or a folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("--bits", type=float, nargs="+", default=[4.5, 5.0], help="the budgets")
    parser.add_argument(
        "--tokens", type=positive, default=2048, help="how many of the first give the perplexity"
    )
    parser.add_argument(
        "--calibration", type=positive, default=2048, help="how many of the next calibrate"
    )
    parser.add_argument("--window", type=positive, default=512, help="tokens in a forward pass")
    parser.add_argument(
        "--output", type=Path, default=Path("compressed"), help="for the models and the plot"
    )
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args(argv)
    if not all(map(math.isfinite, arguments.bits)):
        parser.error("--bits must be finite")
    return arguments


def main(argv: list[str] | None = None) -> tuple[float, list[Point]]:
    arguments = parse(argv)
    text, output = read_text(arguments.text), arguments.output
    if missing := [name for name in NEEDS if find_spec(name) is None]:
        raise SystemExit(f"this needs {', '.join(missing)}: pip install '.[examples]'")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot load the model {arguments.model}: {error}") from None
    # The files hold bfloat16, in which most processors compute slowly.
    model.to(arguments.device, torch.float32).eval()

    every = torch.tensor(tokenizer(text, verbose=False).input_ids, device=arguments.device)
    length = min(arguments.window, getattr(model.config, "max_position_embeddings", math.inf))
    windows, calibration = (
        [w for w in tokens.split(length) if len(w) > 1]
        for tokens in (
            every[: arguments.tokens],
            every[arguments.tokens :][: arguments.calibration],
        )
    )
    if not (windows and calibration):
        raise SystemExit(
            f"{arguments.text} has {len(every)} tokens, which do not give a window of two or more "
            "to measure on and another to calibrate on. Give a smaller --tokens, or a longer text"
        )
    batches = [{"input_ids": w[None], "use_cache": False} for w in calibration]

    candidates = [Policy(weight=fmt) for fmt in FORMATS]
    head = [name for name, m in model.named_modules() if m is model.get_output_embeddings()]
    mixed, uniform = [], []
    try:
        output.mkdir(parents=True, exist_ok=True)
        for bits in sorted(set(arguments.bits)):
            policies = qfast.search(model, candidates, batches, loss, bits=bits, keep=head)
            folder = output / f"{bits:g}-bits"
            mixed.append(measure(f"search, {bits:g}", model, policies, batches, windows, folder))
            tokenizer.save_pretrained(folder)
        for fmt, policy in zip(FORMATS, candidates, strict=True):
            uniform.append(measure(fmt, model, except_head(model, policy), batches, windows, None))
        exact = perplexity(model, windows)
        points = sorted(uniform + mixed, key=lambda point: point.bits)
        counts = [sum(map(len, each)) for each in (windows, calibration)]
        print(f"\nPerplexity on {counts[0]} tokens, calibrated on the next {counts[1]}.")
        print(f"{'':14}{'Bits':>6}{'To nearest':>12}{'GPTQ':>10}")
        for point in points:
            print(f"{point.name:14}{point.bits:6.2f}{point.nearest:12.2f}{point.gptq:10.2f}")
        print(f"{'not rounded':14}{16:6.2f}{exact:12.2f}")
        plot(exact, uniform, mixed, arguments.model, output / "perplexity.png")
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    print(f"The models and perplexity.png are in {output}.")
    return exact, points


if __name__ == "__main__":
    main()
