"""What a row times, and how its result is checked first."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Agreement = NDArray[np.bool_]


class Call(NamedTuple):
    run: Callable[[], Any]
    # Of what `run` gave straight after `torch.manual_seed(SEED)`: which sampled elements are right.
    check: Callable[[Any], Agreement] | None = None


# Takes the input, and an output whose pages are resident.
Work = Callable[[Tensor, Tensor], Call]

SEED = 0
