"""Where compressed-tensors leaves qref, for integers in groups.

Several of its choices can meet in one block. So one calculation takes any set of them: with none it
must give qref's answer, and with all the oracle's.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import qref
from qref import Scaled

from ...expected.intervals import Floats
from ...expected.reference import same_bits
from ...expected.results import Comparison

SCALE_DTYPES = {
    qref.get_format(name): getattr(torch, name) for name in ("float32", "float16", "bfloat16")
}

CHOICES = {
    "epsilon": "gives the scale format's epsilon to a block whose scale is zero or rounds to it",
    "early": "takes the zero point from the scale before that is rounded or limited",
    "signed": "has only signed integers, in which adding the zero point can round another way",
    "-0": "gives -0 for a small negative input if the zero point is 0",
    "infinite": "lets a value overflow float32",
}


def under(c: Comparison, choices: Collection[str] = CHOICES) -> Floats:
    fmt = c.fmt
    assert isinstance(fmt, Scaled)
    x, lo, hi = (operand.astype(np.float32) for operand in c.operands)
    low = np.float32(-(2 ** (fmt.bits - 1)) if "signed" in choices else fmt.min)
    steps = np.float32(2**fmt.bits - 1)
    wanted = (hi - lo) / steps if fmt.rule == "minmax" else np.maximum(-lo, hi) / (steps / 2)
    dtype = SCALE_DTYPES[fmt.scale]
    scale = torch.from_numpy(np.minimum(wanted, fmt.scale.max)).to(dtype).float().numpy()
    scale[scale == 0] = fmt.scale.eps if "epsilon" in choices else fmt.scale.smallest_subnormal
    if c.operation == "scales":
        return scale.astype(np.float64)
    zero_point: Any = np.float32(0)
    if fmt.rule == "minmax":
        # Its 0 / 0, in a block of zeros, becomes some integer. Any gives the same values.
        zero_point = np.nan_to_num(low - lo / (wanted if "early" in choices else scale))
        zero_point = np.rint(zero_point.clip(low, low + steps)) + 0
    codes = np.rint((x / scale + zero_point).clip(low, low + steps))
    values = ((codes if "-0" in choices else codes + 0) - zero_point) * scale
    return (values if "infinite" in choices else np.nan_to_num(values)).astype(np.float64)


def follows_from(choice: str, c: Comparison) -> NDArray[np.bool_]:
    """Where that choice changes the result, once those before it have been made."""
    before = list(CHOICES)[: list(CHOICES).index(choice)]
    changes = ~same_bits(under(c, before), under(c, [*before, choice]))
    return changes & same_bits(c.expected, under(c, ()))
