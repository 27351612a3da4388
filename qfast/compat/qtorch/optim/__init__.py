"""The low-precision optimizer."""

from .optim_low import OptimLP

__all__ = ["OptimLP"]
