"""A Hugging Face language model's perplexity on a text file, in low precision.

By default it compares MX and NVFP4 formats. With --recipes it compares those that are used to serve
models: integer weights in groups, calibrated scales, a quantized KV cache and a rotation.
"""

import argparse
import codecs
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from training import positive

import qfast
from qfast import Cast, Policy, Scaled, Static

FORMATS = ("mxfp8", "mxfp4", "nvfp4")
DISTILGPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"


def policies(fmt: str) -> dict[str, Policy]:
    """Each rounds what the last did, and more."""
    everything = ("linear", "attention", "matmul")
    return {
        "weights": Policy(weight=fmt),
        "+ activations": Policy(weight=fmt, input=fmt),
        "+ attention": Policy(weight=fmt, input=fmt, ops=everything),
    }


def recipes(seed: int = 0) -> dict[str, Policy]:
    int4 = Scaled("uint4", 64, scale="float16", rule="minmax")
    fp8_rows = Scaled("e4m3", "channel", scale="float32", rule="absmax")
    fp8 = Cast("e4m3", scale=Static())
    return {
        "W4A16 in groups": Policy(weight=int4),
        "Static FP8 W8A8": Policy(fp8, fp8_rows),
        "FP8 KV cache": Policy(key=fp8, value=fp8),
        "4-bit KV cache": Policy(key=int4, value=int4),
        "Calibrated NVFP4": Policy(Cast("nvfp4", tensor_scale=Static()), "nvfp4"),
        "4-over-6": Policy(Cast("nvfp4_4over6", tensor_scale=Static()), "nvfp4_4over6"),
        "MXFP4": Policy("mxfp4", "mxfp4"),
        "MXFP4, rotated": Policy("mxfp4", "mxfp4", rotation=32, hadamard_seed=seed),
    }


@contextmanager
def served(model: Any, policy: Policy, calibration: list[Tensor]) -> Iterator[qfast.Simulation]:
    """The model under one recipe, with any static scales calibrated on these windows."""
    casts = [cast for cast in (policy.input, policy.key) if cast is not None]
    with qfast.simulate(model, except_head(model, policy)) as simulation:
        if any(isinstance(cast.scale or cast.tensor_scale, Static) for cast in casts):
            simulation.calibrate([{"input_ids": w[None], "use_cache": False} for w in calibration])
        yield simulation


def except_head(model: Any, policy: Policy) -> dict[str, Policy | None]:
    """As is usual, the last layer stays as it is."""
    heads = [name for name, m in model.named_modules() if m is model.get_output_embeddings()]
    return {"*": policy} | dict.fromkeys(heads)


@torch.no_grad()
def perplexity(model: Any, windows: list[Tensor]) -> float:
    total = 0.0
    for window in windows:
        logits = model(window[None], use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    return math.exp(total / sum(len(window) - 1 for window in windows))


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with its mark. Lines end as they do in a model's training data."""
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8, at byte {error.start}. Save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def main(argv: list[str] | None = None) -> dict[tuple[str, str], float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument(
        "--model", help=f"a name on the hub, or a folder ({DISTILGPT2}, or with --recipes {SMOL})"
    )
    parser.add_argument(
        "--tokens", type=positive, default=4096, help="how many of the first to use"
    )
    parser.add_argument("--window", type=positive, default=512, help="tokens in a forward pass")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--recipes", action="store_true", help="compare the recipes for serving")
    parser.add_argument(
        "--calibration", type=positive, help="how many of the next tokens calibrate a recipe (1024)"
    )
    parser.add_argument("--seed", type=int, help="of the recipe with a rotation (0)")
    arguments = parser.parse_args(argv)
    if not arguments.recipes and (arguments.calibration, arguments.seed) != (None, None):
        parser.error("--calibration and --seed are for --recipes")
    if not 0 <= (arguments.seed or 0) < 2**64:
        parser.error("--seed must be from 0 to 2^64 - 1")
    arguments.model = arguments.model or (SMOL if arguments.recipes else DISTILGPT2)
    text = read_text(arguments.text)
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    except ImportError:
        raise SystemExit("this needs transformers: pip install '.[examples]'") from None
    except (OSError, ValueError) as error:
        raise SystemExit(f"cannot load the model {arguments.model}: {error}") from None
    model.to(arguments.device).eval()

    every = torch.tensor(tokenizer(text, verbose=False).input_ids, device=arguments.device)
    tokens, unseen = every[: arguments.tokens], every[arguments.tokens :]
    length = min(arguments.window, getattr(model.config, "max_position_embeddings", math.inf))
    windows = [w for w in tokens.split(length) if len(w) > 1]
    if not windows:
        raise SystemExit(f"{arguments.text} gives no window of two tokens or more")
    if arguments.recipes and not len(unseen):
        raise SystemExit(
            f"{arguments.text} has {len(every)} tokens, which leaves none to calibrate on. "
            "Give a smaller --tokens, or a longer text"
        )

    results = {("float32", ""): perplexity(model, windows)}
    print(f"{arguments.model}, {len(tokens)} tokens. float32: {results['float32', '']:.2f}")
    if arguments.recipes:
        calibration = unseen[: arguments.calibration or 1024]
        print(f"Static scales are calibrated on the next {len(calibration)} tokens.")
        for name, policy in recipes(arguments.seed or 0).items():
            with served(model, policy, list(calibration.split(length))) as simulation:
                found = perplexity(model, windows)
            if any(entry.cast for entry in simulation.coverage().covered):
                results[name, ""] = found
                print(f"{name:18}{found:10.2f}", flush=True)
            else:
                print(f"{name:18}not simulated: it reaches nothing in this model", flush=True)
        return results
    print(f"{'':8}" + "".join(f"{name:>15}" for name in policies(FORMATS[0])))
    for fmt in FORMATS:
        for name, policy in policies(fmt).items():
            with qfast.simulate(model, except_head(model, policy)):
                results[fmt, name] = perplexity(model, windows)
        print(f"{fmt:8}" + "".join(f"{results[fmt, name]:15.2f}" for name in policies(fmt)))
    return results


if __name__ == "__main__":
    main()
