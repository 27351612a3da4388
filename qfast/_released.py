"""The private paths that pickles of version 0.1.0 name, and where each thing is now.

A pickle names a function by the module that defines it, so the public functions are here too: a
model or an `OptimLP` may hold `partial(qfast.quantize, ...)`. A class whose attributes have been
renamed reads the old ones in its `__setstate__`.
"""

import sys
from types import ModuleType

from ._backends.choice import backends, use_backend
from ._ops.codes.elements import decode, encode
from ._ops.codes.packed import pack
from ._ops.matmul.product import matmul
from ._ops.quantize import quantize
from ._plan.dtypes import get_format
from ._training.observe import observation, recorder, statistics
from ._training.optim import loss_scale, rounder, weights
from ._training.simulate.modules import scope
from ._training.simulate.policies import coverage
from ._training.simulate.simulation import remove_simulation, simulate
from ._training.simulate.weights import round_weights

# A package is listed even if it is empty, since importing a module imports its parents.
_MOVED: dict[str, dict[str, object]] = {
    "_backends": {"backends": backends, "use_backend": use_backend},
    "_codes": {"decode": decode, "encode": encode},
    "_dtypes": {"get_format": get_format},
    "_matmul": {},
    "_matmul.operator": {"matmul": matmul},
    "_observe": {},
    "_observe.observation": {"observe": observation.observe},
    "_observe.recorder": {"Key": recorder.Key, "Recorder": recorder.Recorder},
    "_observe.tally": {"Effect": statistics.Effect, "Tally": statistics.TensorStatistics},
    "_optim": {},
    "_optim.loss_scale": {"LossScale": loss_scale.LossScale},
    "_optim.rounder": {"Rounder": rounder.Rounder},
    "_optim.weights": {"Master": weights.Master, "Weights": weights.Weights},
    "_packed": {"pack": pack},
    "_quantize": {"quantize": quantize},
    "_simulate": {},
    "_simulate.coverage": {
        "Coverage": coverage.Coverage,
        "Covered": coverage.Covered,
        "LeftOut": coverage.LeftOut,
        "Sighting": coverage.CoverageRecord,
    },
    "_simulate.scope": {"Scope": scope.Scope},
    "_simulate.simulation": {"remove_simulation": remove_simulation, "simulate": simulate},
    "_simulate.weights": {"round_weights": round_weights},
}


def alias_modules() -> None:
    """Puts the old modules in `sys.modules`, where `pickle` finds them once it has imported qfast.

    A path that is still in use, as `_backends` is, gains the old names.
    """
    for path, contents in _MOVED.items():
        name = f"qfast.{path}"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(contents)
