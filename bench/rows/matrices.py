"""Matrix products: accumulators, and every model of a matrix unit."""

from collections.abc import Iterator
from typing import Any

import qfast

from ..work import products
from ..work.calls import Work
from .row import Row, Versus

# Each model, with each length of block that it has. mmasim has all but the last.
_UNITS = {
    "H100 float16": ("h100", "float16"),
    "V100 float16": ("v100", "float16"),
    "A100 bfloat16": ("a100", "bfloat16"),
    "B200 e2m3": ("b200", "e2m3"),
    "B200 mxfp8": ("b200", "mxfp8"),
    "B200 mxfp4": ("b200", "mxfp4"),
    "B200 nvfp4": ("b200", "nvfp4"),
    "MI100 float16": ("mi100", "float16"),
    "MI100 bfloat16": ("mi100", "bfloat16"),
    "MI250 bfloat16": ("mi250", "bfloat16"),
    "MI300 bfloat16": ("mi300", "bfloat16"),
    "MI300 tf32": ("mi300", "tf32"),
    "MI300 e4m3fnuz": ("mi300", "float8_e4m3fnuz"),
    "avx512_bf16": ("avx512_bf16", "bfloat16"),
}
_UNIT_TARGET = 25


def _row(name: str, run: Work, bound: float | None = None) -> Row:
    versus = Versus("torch.mm", products.torch_mm, bound)
    return Row("512 x 512 x 512 matmul", name, run, 512 * 512, versus, streams=False)


def _on_unit(gpu: str, inputs: str, output: str = "float32", **options: Any) -> Work:
    return products.ours(qfast.tensor_core(gpu, inputs, output, **options), inputs)


def rows(quick: bool) -> Iterator[Row]:
    yield _row("float16 accumulator", products.ours(qfast.Accumulator("float16")), 40)
    for name in ["H100 float16"] if quick else _UNITS:
        yield _row(name, _on_unit(*_UNITS[name]), _UNIT_TARGET)
    if quick:
        return
    yield _row("V100 float16 to float16", _on_unit("v100", "float16", "float16"), _UNIT_TARGET)
    yield _row("H100 e4m3", _on_unit("h100", "e4m3", promote=128), _UNIT_TARGET)
    interleaved = _on_unit("b200", "e4m3", instruction="mma.sync")
    yield _row("B200 e4m3 by mma.sync", interleaved, _UNIT_TARGET)
    yield _row("float16 stochastic", products.ours(qfast.Accumulator("float16", "stochastic")))
    # At 512, mmasim would take seconds for each call.
    for name, hardware in list(_UNITS.items())[:-1]:
        peer = (f"mmasim {name}", products.mmasim(*hardware), 128 * 128)
        versus = Versus("qfast", _on_unit(*hardware))
        yield Row("128 x 128 x 128 matmul", *peer, versus, peer="mmasim", streams=False)
