"""`lower` and `sequential_lower`. They match exactly QPyTorch's classes, and no subclass or newer
layer, since rounding any other would change the results of existing scripts."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from qref._formats import check_choice

from ...._torch import own_children
from ..number import Number
from ..quant import Quantizer

__all__ = ["lower", "sequential_lower"]


def _classes(names: str = "", **ranks: str) -> list[type[nn.Module]]:
    """Classes of `torch.nn` by name. `Conv="12"` means `Conv1d` and `Conv2d`."""
    spatial = [f"{stem}{rank}d" for stem, listed in ranks.items() for rank in listed]
    return [getattr(nn, name) for name in (*spatial, *names.split())]


SEQUENTIAL_LAYERS = _classes("Sequential ModuleList")
DICT_LAYERS = _classes("ModuleDict")
CONV_LAYERS = _classes("Fold Unfold", Conv="123", ConvTranspose="123")
LINEAR_LAYERS = _classes("Bilinear Linear")
POOL_LAYERS = _classes(
    AdaptiveAvgPool="123",
    AdaptiveMaxPool="123",
    AvgPool="123",
    FractionalMaxPool="2",
    LPPool="12",
    MaxPool="123",
    MaxUnpool="123",
)
PAD_LAYERS = _classes(ConstantPad="123", ReflectionPad="12", ReplicationPad="12", ZeroPad="2")
ACTIVATION_LAYERS = _classes(
    "ELU Hardshrink Hardtanh LeakyReLU LogSigmoid LogSoftmax PReLU ReLU ReLU6 RReLU SELU Sigmoid "
    "Softmax Softmax2d Softmin Softplus Softshrink Softsign Tanh Tanhshrink Threshold"
)
NORM_LAYERS = _classes("GroupNorm LayerNorm LocalResponseNorm", BatchNorm="123", InstanceNorm="123")
DROPOUT_LAYERS = _classes("AlphaDropout Dropout", Dropout="23")
LOSS_LAYERS = _classes(
    "BCELoss BCEWithLogitsLoss CrossEntropyLoss HingeEmbeddingLoss KLDivLoss L1Loss MSELoss "
    "MarginRankingLoss MultiLabelMarginLoss MultiLabelSoftMarginLoss MultiMarginLoss NLLLoss "
    "PoissonNLLLoss SmoothL1Loss SoftMarginLoss TripletMarginLoss"
)
LAYERS_TYPES = {
    "activation": ACTIVATION_LAYERS,
    "conv": CONV_LAYERS,
    "dropout": DROPOUT_LAYERS,
    "linear": LINEAR_LAYERS,
    "loss": LOSS_LAYERS,
    "normalization": NORM_LAYERS,
    "pad": PAD_LAYERS,
    "pool": POOL_LAYERS,
}


def _chosen(model: nn.Module, kinds: Sequence[str]) -> set[type[nn.Module]]:
    if not isinstance(model, nn.Module) or isinstance(kinds, str):
        raise TypeError(
            "give a torch.nn.Module, and a list of layer types such as ['conv', 'linear']"
        )
    return {
        cls
        for kind in kinds
        for cls in LAYERS_TYPES[check_choice("layer type", kind, list(LAYERS_TYPES))]
    }


class _Lowered:
    """A layer's forward, and then the quantizer. A copy of the layer gets its own."""

    def __init__(self, layer: nn.Module, quantizer: Quantizer) -> None:
        self.layer, self.previous, self.quantizer = layer, vars(layer).get("forward"), quantizer

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.layer, self.quantizer = state["layer"], state["quantizer"]
        # Version 0.1.0 pickled the layer's previous forward as "shadowed".
        self.previous = state["shadowed" if "shadowed" in state else "previous"]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        forward = self.previous or type(self.layer).forward.__get__(self.layer)
        return self.quantizer(forward(*args, **kwargs))


def lower(
    model: nn.Module,
    layer_types: Sequence[str] = [],
    forward_number: Number | None = None,
    backward_number: Number | None = None,
    forward_rounding: str = "stochastic",
    backward_rounding: str = "stochastic",
) -> None:
    """In place. The `state_dict` keeps its keys."""
    quantizer = Quantizer(forward_number, backward_number, forward_rounding, backward_rounding)
    classes = _chosen(model, layer_types)
    for layer in model.modules():
        if type(layer) in classes:
            vars(layer)["forward"] = _Lowered(layer, quantizer)


def sequential_lower(
    model: nn.Module,
    layer_types: Sequence[str] = [],
    forward_number: Number | None = None,
    backward_number: Number | None = None,
    forward_rounding: str = "stochastic",
    backward_rounding: str = "stochastic",
) -> nn.Module:
    """A copy, in which each chosen layer is a `Sequential` of itself and a quantizer."""
    quantizer = Quantizer(forward_number, backward_number, forward_rounding, backward_rounding)
    classes = _chosen(model, layer_types)

    def visit(module: nn.Module) -> nn.Module:
        if not own_children(module):
            return nn.Sequential(module, quantizer) if type(module) in classes else module
        for name in _reached(module):
            if (child := own_children(module)[name]) is not None:
                own_children(module)[name] = visit(child)
        return module

    return visit(copy.deepcopy(model))


def _reached(module: nn.Module) -> list[str]:
    """The children that QPyTorch visits. Skipping the same ones keeps its checkpoints' keys."""
    names = list(own_children(module))
    if type(module) in SEQUENTIAL_LAYERS:  # as many of the first as there are distinct children
        return names[: len(list(module.children()))]
    return (
        names if type(module) in DICT_LAYERS else [name for name in names if not name[0].isdigit()]
    )
