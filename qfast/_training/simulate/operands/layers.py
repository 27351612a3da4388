"""How torch's own layer classes use their parameters, for when there is no batch to show it."""

from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.utils import parametrize

from qfast._training.casts.cast import Cast

from .convolution import Convolution
from .geometry import B, C
from .layout import Dims, has_tensor_scale

_MATRIX = Dims((1,), (0,))
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_RECURRENT = (nn.RNN, nn.GRU, nn.LSTM, nn.RNNCell, nn.GRUCell, nn.LSTMCell)
_NO_PRODUCT = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)


def operands(
    module: nn.Module, where: str, cast: Cast | None
) -> Iterator[tuple[Tensor, str, Dims | None]]:
    """Each of its own parameters that has two dimensions or more, with the kind of product that it
    enters and how, or "" and None. It raises if its policy has a `cast` and the use is unknown."""
    own = dict(module.named_parameters(recurse=False))
    is_computed = parametrize.is_parametrized(module) or any(
        name in own for name in ("weight_orig", "weight_v")
    )
    if cast is not None and is_computed:
        raise ValueError(
            f"the weight in {where} is computed on each call, so it cannot be rounded once. "
            "Give that module the policy None, or use simulate"
        )
    for name, parameter in own.items():
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{where} has no weights until it has run. Give a batch")
        if parameter.ndim < 2 or not parameter.numel():
            continue
        use = _use(module, name, cast)
        if use is None and cast is not None:
            raise ValueError(
                f"the class of {where} does not show how it uses its parameter {name!r}. Give a "
                "batch, or give that module the policy None"
            )
        yield parameter, *(use or ("", None))


def _use(module: nn.Module, name: str, cast: Cast | None) -> tuple[str, Dims | None] | None:
    def is_one_of(*kinds: type[nn.Module]) -> bool:
        """A subclass that has its own `forward` may do anything."""
        return any(isinstance(module, k) and type(module).forward is k.forward for k in kinds)

    if is_one_of(nn.Linear) and name == "weight":
        return "linear", _MATRIX
    if is_one_of(*_CONVOLUTIONS, *_TRANSPOSED) and name == "weight":
        assert isinstance(module, _CONVOLUTIONS + _TRANSPOSED)
        ones = [1] * len(module.stride)
        geometry = Convolution(ones, ones, ones, module.transposed, ones, module.groups)
        return "conv", geometry.dims(B, C)
    if is_one_of(*_RECURRENT) and name.startswith("weight_"):
        return "recurrent", _MATRIX
    if is_one_of(nn.MultiheadAttention):
        # Cross-attention splits this one, and its parts then share no tile and no tensor scale.
        if name == "in_proj_weight" and cast is not None and _spans_rows(cast):
            return None
        return ("linear", _MATRIX) if name.endswith("proj_weight") else ("", None)
    return ("", None) if isinstance(module, _NO_PRODUCT) else None


def _spans_rows(cast: Cast) -> bool:
    return has_tensor_scale(cast) or isinstance(getattr(cast.fmt, "block", None), tuple)
