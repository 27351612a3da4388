"""A module that rounds what passes through it."""

import torch

from ._torch import own_children
from ._training.casts.quantizer import Quantizer

__all__ = ["Quantizer", "strip_quantizers"]


def strip_quantizers(model: torch.nn.Module) -> torch.nn.Module:
    """Replace each `Quantizer` inside `model` by an identity, in place, and return the model."""
    if isinstance(model, Quantizer):
        return torch.nn.Identity()
    for module in list(model.modules()):
        for name, child in own_children(module).items():
            if isinstance(child, Quantizer):
                own_children(module)[name] = torch.nn.Identity().train(child.training)
    return model
