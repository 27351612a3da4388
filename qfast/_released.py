"""The private paths that pickles of version 0.1.0 name, and where each class is now."""

import sys
from types import ModuleType

from ._training.observe import recorder, statistics
from ._training.optim import loss_scale, rounder, weights
from ._training.simulate.modules import scope
from ._training.simulate.policies import coverage

_CLASSES: dict[str, dict[str, type]] = {
    "_observe": {},
    "_observe.recorder": {"Key": recorder.Key, "Recorder": recorder.Recorder},
    "_observe.tally": {"Effect": statistics.Effect, "Tally": statistics.TensorStatistics},
    "_optim": {},
    "_optim.loss_scale": {"LossScale": loss_scale.LossScale},
    "_optim.rounder": {"Rounder": rounder.Rounder},
    "_optim.weights": {"Master": weights.Master, "Weights": weights.Weights},
    "_simulate": {},
    "_simulate.coverage": {
        "Coverage": coverage.Coverage,
        "Covered": coverage.Covered,
        "LeftOut": coverage.LeftOut,
        "Sighting": coverage.CoverageRecord,
    },
    "_simulate.scope": {"Scope": scope.Scope},
}


def alias_modules() -> None:
    """`pickle` imports `qfast` before any module inside it, and then finds these."""
    for path, classes in _CLASSES.items():
        module = sys.modules[f"qfast.{path}"] = ModuleType(f"qfast.{path}")
        vars(module).update(classes)
