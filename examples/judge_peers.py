"""Judges other libraries' quantizers, and prints a table of who conforms where.

Each is also a subject on its own:

    qfast conformance --subject examples/judge_peers.py:SUBJECTS.torch.e4m3 --format e4m3
"""

import argparse
import importlib
import os
import sysconfig
import tempfile
from functools import partial
from importlib import metadata
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qfast.conformance import Verdict, check

_TYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e8m0": "float8_e8m0fnu"}


def torch_cast(fmt: str, x: Tensor) -> Tensor:
    return x.to(getattr(torch, _TYPES.get(fmt, fmt))).float()


def ml_dtypes_cast(fmt: str, x: Tensor) -> Tensor:
    import ml_dtypes

    narrow = getattr(ml_dtypes, (_TYPES | {"e2m1": "float4_e2m1fn"}).get(fmt, fmt))
    with np.errstate(all="ignore"):
        return torch.from_numpy(x.numpy().astype(narrow).astype(np.float32))


def gfloat_round(fmt: str, x: Tensor) -> Tensor:
    import gfloat.formats

    info = getattr(gfloat.formats, f"format_info_{'' if fmt == 'bfloat16' else 'ocp_'}{fmt}")
    with np.errstate(all="ignore"):
        saturates = not info.num_infs
        return torch.from_numpy(gfloat.round_ndarray(info, x.double().numpy(), sat=saturates))


def softposit_round(fmt: str, x: Tensor) -> Tensor:
    import softposit

    width = int(fmt.removeprefix("posit"))
    y = torch.tensor([float(softposit.posit_2(value, width)) for value in x.tolist()]).double()
    return y.masked_fill(y.isinf(), torch.nan)  # it shows NaR as infinity


def torchao_round(fmt: str, x: Tensor) -> Tensor:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

    if fmt == "nvfp4_torchao":
        scale = per_tensor_amax_to_scale(x.abs().max())
        return NVFP4Tensor.to_nvfp4(x, 16, scale).dequantize(x.dtype)
    element = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8": torch.float8_e4m3fn}[fmt]
    return MXTensor.to_mx(x, element, 32).dequantize(x.dtype)


def qpytorch_round(package: str, fmt: str, x: Tensor) -> Tensor:
    function, *arguments = {
        "e4m3": ("float", 4, 3),
        "e5m2": ("float", 5, 2),
        "bfloat16": ("float", 8, 7),
        "int8": ("fixed_point", 8, 0),
        "posit8": ("posit", 8, 2),
    }[fmt]
    quantize = getattr(importlib.import_module(f"{package}.quant"), f"{function}_quantize")
    return quantize(x, *arguments, rounding="nearest")


_FLOATS = ("e4m3", "e5m2", "bfloat16")
PEERS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "torch": (torch_cast, (*_FLOATS, "float16", "e8m0")),
    "ml_dtypes": (ml_dtypes_cast, (*_FLOATS, "e2m1", "e8m0")),
    "gfloat": (gfloat_round, (*_FLOATS, "e2m1", "e8m0")),
    "softposit": (softposit_round, ("posit8", "posit16")),
    "torchao": (torchao_round, ("mxfp8", "mxfp4", "nvfp4_torchao")),
    "qtorch": (partial(qpytorch_round, "qtorch"), (*_FLOATS, "int8")),
    "qtorch_plus": (partial(qpytorch_round, "qtorch_plus"), (*_FLOATS, "int8", "posit8")),
}
SUBJECTS = SimpleNamespace(
    **{
        peer: SimpleNamespace(**{fmt: partial(function, fmt) for fmt in formats})
        for peer, (function, formats) in PEERS.items()
    }
)


def cells(verdict: Verdict) -> str:
    """The kinds of mismatch, and what it matches."""
    closest = f"Nearly `{verdict.closest}`" if verdict.closest else ""
    closest = f"`{verdict.matches[0]}`" if verdict.matches else closest
    return f"{', '.join([*verdict.kinds, *verdict.errors])} | {closest}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PEERS, default=PEERS)
    peers = parser.parse_args(argv).only
    print("| Peer | Format | Differs in | Does match |\n|---|---|---|---|")
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # for ninja
    for peer in peers:
        try:
            name = f"{peer} {metadata.version(peer)}"
        except metadata.PackageNotFoundError:
            print(f"| {peer} | | Not installed | |")
            continue
        # The two QPyTorch packages compile on first use, to modules of the same name.
        with tempfile.TemporaryDirectory() as os.environ["TORCH_EXTENSIONS_DIR"]:
            verdicts = {
                fmt: check(f"{__file__}:SUBJECTS.{peer}.{fmt}", fmt, timeout=300)
                for fmt in PEERS[peer][1]
            }
        if passed := [f"`{fmt}`" for fmt, verdict in verdicts.items() if verdict]:
            print(f"| {name} | {', '.join(passed)} | Nothing: it conforms | |")
        for fmt, verdict in verdicts.items():
            if not verdict:
                print(f"| {name} | `{fmt}` | {cells(verdict)} |", flush=True)


if __name__ == "__main__":
    main()
