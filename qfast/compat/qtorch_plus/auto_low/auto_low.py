"""The same as QPyTorch's."""

from ...qtorch.auto_low.auto_low import (  # noqa: F401
    ACTIVATION_LAYERS,
    CONV_LAYERS,
    DICT_LAYERS,
    DROPOUT_LAYERS,
    LAYERS_TYPES,
    LINEAR_LAYERS,
    LOSS_LAYERS,
    NORM_LAYERS,
    PAD_LAYERS,
    POOL_LAYERS,
    SEQUENTIAL_LAYERS,
    lower,
    sequential_lower,
)

__all__ = ["lower", "sequential_lower"]
