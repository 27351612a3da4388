"""The operators that `simulate` knows, by name. A handler returns None to change nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..frames.origins import ACTIVATION, tensors_in
from ..frames.site import Site
from ..operands.convolution import Convolution
from ..policies.names import SUMS, spatial
from . import attention, matrices, recurrent
from .arithmetic import note_terms, note_unknown

Handler = Callable[..., Any]

# The keys of two handlers: for a product that has none of its own, and another library's operator.
OPAQUE, FOREIGN = "(opaque)", "(foreign)"
# What torch.ops and NumPy call the arguments. torch takes NumPy's names in every function.
_ALIASES = {
    "self": "input",
    "x": "input",
    "a": "input",
    "x1": "input",
    "x2": "other",
    "axis": "dim",
}


def handle(key: str, site: Site, is_product: bool) -> Any:
    """Makes the call. A product is always accounted for, as covered or as left out."""
    args, kwargs = site.args, site.kwargs
    kwargs = {_ALIASES.get(k, k): v for k, v in kwargs.items()} if kwargs else {}
    out = kwargs.pop("out", None)
    if is_product and key != OPAQUE:
        dtype = kwargs.pop("out_dtype", None)
        if args and isinstance(args[-1], torch.dtype):
            args, dtype = args[:-1], args[-1]
        if dtype is not None and tensors_in([*args, *kwargs.values()])[0].dtype != dtype:
            return site.unsupported("its result has a dtype of its own, from out_dtype=")
    y = HANDLERS[key](site, *args, **kwargs)
    if y is None and not site.has_run:  # one that only writes to its arguments gives None too
        y = site.original()  # first, since torch has the better error for a bad call
        if is_product and not site.accounted:
            site.cannot_round("qfast does not know this form of the call")
    elif isinstance(out, Tensor) and y is not None and y is not out:
        y = (out if out.shape == y.shape else out.resize_(y.shape)).copy_(y)
    return y


def _conv(
    site: Site,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    n = weight.ndim - 2
    if padding == "same":
        spans = [d * (k - 1) for d, k in zip(_each(dilation, n), weight.shape[2:], strict=True)]
        if any(span % 2 for span in spans):  # the odd zero goes at the end
            input = functional.pad(input, [p for span in reversed(spans) for p in (0, span % 2)])
        padding = [span // 2 for span in spans]
    padding = 0 if padding == "valid" else padding
    return _convolution(site, input, weight, bias, stride, padding, dilation, False, 0, groups)


def _conv_transpose(
    site: Site,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor | None:
    options = (stride, padding, dilation, True, output_padding, groups)
    return _convolution(site, input, weight, bias, *options)


def _convolution(
    site: Site,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    *_: Any,
    **__: Any,
) -> Tensor | None:
    """The ignored arguments only choose among cuDNN's algorithms."""
    n = weight.ndim - 2
    if input.ndim not in (n + 1, n + 2) or not 1 <= n <= 3:
        return None  # torch has the better error
    options = [_each(option, n) for option in (stride, padding, dilation)]
    geometry = Convolution(*options, transposed, _each(output_padding, n), groups)  # type: ignore[call-arg, arg-type]
    batched = input.ndim == n + 2
    roles = site.layer_roles(input, weight)
    x = input if batched else input[None]
    y = site.product("conv", geometry, geometry.native, x, weight, bias, roles)
    return y if y is None or batched else y[0]


def _each(value: Any, n: int) -> list[int]:
    values = list(value) if isinstance(value, (list, tuple)) else [value]
    return values * n if len(values) == 1 else values


def _result(op: str, site: Site, *args: Any, **kwargs: Any) -> Any:
    in_place = site.function.endswith("_") or kwargs.get("inplace", False)
    if not (in_place and site.covers(op)):
        return site.result(op, site.original)
    # Its backward pass may need the result as it was before the rounding.
    x = args[0] if args else kwargs.pop("input")
    return x.copy_(site.result(op, lambda: site.call(x.clone(), *args[1:], **kwargs)))


def _opaque(site: Site, *args: Any, **kwargs: Any) -> Any:
    attends = ("attention" in site.function or "attn" in site.function) and not site.matrices()
    reason = "qfast cannot see the products inside this operator"
    return site.unsupported(reason, "attention" if attends else None)


def _foreign(site: Site, *args: Any, **kwargs: Any) -> Any:
    """An operator that counts as a product only if it takes a weight matrix and an activation."""
    operands = [x for x in tensors_in([*args, *kwargs.values()]) if x.is_floating_point()]
    mixes = ACTIVATION in [site.frame.origin(x).kind for x in operands] and site.matrices()
    return _opaque(site) if mixes else note_unknown(site, site.original())


_ACTIVATIONS = """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid
    log_softmax logsigmoid mish prelu relu relu6 rrelu selu sigmoid silu softmax softmin softplus
    softshrink softsign tanh tanhshrink threshold _threshold glu expit"""
_NORMS = "batch_norm group_norm instance_norm layer_norm local_response_norm normalize rms_norm"
_POOLS = spatial(
    "avg_pool{}", "lp_pool{}", "adaptive_avg_pool{}", "max_pool{}", "max_pool{}_with_indices",
    "adaptive_max_pool{}", "adaptive_max_pool{}_with_indices", "fractional_max_pool{}",
    "fractional_max_pool{}_with_indices",
)  # fmt: skip
_LOSSES = """binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss
    cross_entropy cross_entropy_loss ctc_loss gaussian_nll_loss hinge_embedding_loss huber_loss
    kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss
    triplet_margin_loss triplet_margin_with_distance_loss"""

_BY_NAMES: dict[str, Handler] = {
    "linear": matrices.linear,
    "matmul __matmul__ __rmatmul__ linalg_matmul mm bmm mv dot vdot": matrices.matmul,
    "addmm addmm_ addmv addmv_ baddbmm baddbmm_ addbmm addbmm_ addr addr_": matrices.add_product,
    "outer ger": matrices.outer,
    "inner": matrices.inner,
    "linalg_vecdot": matrices.vecdot,
    "tensordot": matrices.tensordot,
    "einsum": matrices.einsum,
    "linalg_multi_dot chain_matmul": matrices.chain,
    "_grouped_mm grouped_mm transformers::grouped_mm_fallback": matrices.grouped,
    spatial("conv{}"): _conv,
    spatial("conv_transpose{}"): _conv_transpose,
    "convolution _convolution": _convolution,
    "scaled_dot_product_attention": attention.scaled_dot_product,
    "multi_head_attention_forward": attention.multi_head,
    " ".join(recurrent.KINDS): recurrent.layers,
    " ".join(f"{kind}_cell" for kind in recurrent.KINDS): recurrent.cell,
    _NORMS: partial(_result, "norm"),
    " ".join(f"{name} {name}_" for name in _ACTIVATIONS.split()): partial(_result, "activation"),
    _POOLS: partial(_result, "pooling"),
    "embedding embedding_bag": partial(_result, "embedding"),
    _LOSSES: partial(_result, "loss"),
    " ".join(SUMS): note_terms,
    OPAQUE: _opaque,
    f"{FOREIGN} cosine_similarity": _foreign,
}
HANDLERS = {name: handler for names, handler in _BY_NAMES.items() for name in names.split()}
