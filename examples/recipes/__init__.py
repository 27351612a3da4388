"""Published ways to train in low precision, each a function of the data, the steps and a seed."""

from collections.abc import Callable
from functools import partial

from images import Data
from training import Run

from . import bfloat16, fixed16, float32, fp8, hybrid_fp8, mxfp8, nvfp4, posits, swalp, wage

RECIPES: dict[str, Callable[[Data, int, int], Run]] = {
    "float32": float32.run,
    "bfloat16": bfloat16.run,
    "fp8": fp8.run,
    "hybrid-fp8": hybrid_fp8.run,
    "wage": wage.run,
    "swalp": swalp.run,
    "fixed16-stochastic": partial(fixed16.run, rounding="stochastic"),
    "fixed16-nearest": partial(fixed16.run, rounding="nearest_even"),
    **{f"posit{width}": partial(posits.run, width=width) for width in (7, 8, 9)},
    "mxfp8": mxfp8.run,
    "nvfp4": nvfp4.run,
}
