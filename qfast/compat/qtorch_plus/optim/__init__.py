"""The same as QPyTorch's."""

from ...qtorch.optim import OptimLP

__all__ = ["OptimLP"]
