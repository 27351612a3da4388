"""A Hugging Face language model's perplexity on a text file, under MX and NVFP4 formats."""

import argparse
import codecs
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from training import positive

import qfast

FORMATS = ("mxfp8", "mxfp4", "nvfp4")


def policies(fmt: str) -> dict[str, qfast.Policy]:
    """Each rounds what the last did, and more."""
    everything = ("linear", "attention", "matmul")
    return {
        "weights": qfast.Policy(weight=fmt),
        "+ activations": qfast.Policy(weight=fmt, input=fmt),
        "+ attention": qfast.Policy(weight=fmt, input=fmt, ops=everything),
    }


def except_head(model: Any, policy: qfast.Policy) -> dict[str, qfast.Policy | None]:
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
        "--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder"
    )
    parser.add_argument(
        "--tokens", type=positive, default=4096, help="how many of the first to use"
    )
    parser.add_argument("--window", type=positive, default=512, help="tokens in a forward pass")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args(argv)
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

    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids[: arguments.tokens])
    length = min(arguments.window, getattr(model.config, "max_position_embeddings", math.inf))
    windows = [w for w in tokens.to(arguments.device).split(length) if len(w) > 1]
    if not windows:
        raise SystemExit(f"{arguments.text} gives no window of two tokens or more")

    results = {("float32", ""): perplexity(model, windows)}
    print(f"{arguments.model}, {len(tokens)} tokens. float32: {results['float32', '']:.2f}")
    print(f"{'':8}" + "".join(f"{name:>15}" for name in policies(FORMATS[0])))
    for fmt in FORMATS:
        for name, policy in policies(fmt).items():
            with qfast.simulate(model, except_head(model, policy)):
                results[fmt, name] = perplexity(model, windows)
        print(f"{fmt:8}" + "".join(f"{results[fmt, name]:15.2f}" for name in policies(fmt)))
    return results


if __name__ == "__main__":
    main()
