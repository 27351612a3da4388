"""The operators that `simulate` knows, by name. A handler's None leaves the call as it is."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import attention
from .contraction import (
    Contraction,
    Labels,
    contraction,
    einsum_labels,
    linear_labels,
    matmul_labels,
    tensordot_labels,
)
from .convolution import Convolution
from .site import Site, is_dense_float

Handler = Callable[..., Any]


def _linear(site: Site, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    # nn.MultiheadAttention applies its last layer's weight itself.
    projection = getattr(site.scope.module, "out_proj", None) if site.frame.in_attention else None
    if projection is not None and projection.weight is weight:
        site.scope = projection.forward
    geometry = contraction(input, weight, linear_labels(input, weight))
    return site.product("linear", geometry, functional.linear, input, weight, bias)


def _pair(
    site: Site,
    native: Callable[..., Tensor],
    a: Tensor,
    b: Tensor,
    labels: list[Labels],
    bias: Tensor | None = None,
) -> Tensor | None:
    op, roles = _kind(site, a, b)
    return site.product(op, contraction(a, b, labels), native, a, b, bias, roles)


def _kind(site: Site, a: Tensor, b: Tensor) -> tuple[str, tuple[str, str]]:
    """The op, and the operands' roles."""
    first, second = ["weight" if site.frame.is_weight(x) else "input" for x in (a, b)]
    op = "attention" if site.frame.in_attention else "matmul"
    return "linear" if "weight" in (first, second) else op, (first, second)


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, b, _: function(a, b)


def _operands(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """torch names the operands differently in each function, but in an order that sorts."""
    order = ("input", "x", "mat", "mat1", "batch1", "vec1", "a", "other", "y", "tensor")
    names = sorted(kwargs, key=lambda name: order.index(name) if name in order else len(order))
    return [*args, *(kwargs[name] for name in names)]


def _matmul(site: Site, *args: Any, **kwargs: Any) -> Tensor | None:
    a, b = _operands(args, kwargs)
    if site.function == "__rmatmul__":
        a, b = b, a
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.ndim and b.ndim):
        return None
    return _pair(site, _plain(torch.matmul), a, b, matmul_labels(a, b))


def _add_product(site: Site, *args: Any, beta: Any = 1, alpha: Any = 1, **kwargs: Any) -> Any:
    """addmm and its kin. An addend that is added unscaled to a product with a weight is a bias."""
    addend, a, b = _operands(args, kwargs)
    function = getattr(torch, site.function.rstrip("_"))
    labels = {
        "addbmm": [["b", "m", "k"], ["b", "k", "n"], ["m", "n"]],
        "addr": [["m"], ["n"], ["m", "n"]],
    }.get(site.function.rstrip("_")) or matmul_labels(a, b)
    is_bias = alpha == beta == 1 and (site.frame.is_weight(a) or site.frame.is_weight(b))
    policy = site.scope.policy
    if is_bias or policy is None or _kind(site, a, b)[0] not in policy.ops:
        native = partial(_with_addend_first, partial(function, beta=beta, alpha=alpha))
        y = _pair(site, native, a, b, labels, addend)
    else:
        geometry = contraction(a, b, labels)
        y = _pair(site, partial(_by_geometry, geometry), a, b, labels)
        if y is not None:
            y = y * alpha if beta == 0 else torch.add(addend * beta, y, alpha=alpha).to(y.dtype)
    return addend.copy_(y) if y is not None and site.function.endswith("_") else y


def _with_addend_first(function: Handler, a: Tensor, b: Tensor, addend: Tensor) -> Tensor:
    return function(addend, a, b)


def _by_geometry(geometry: Contraction, a: Tensor, b: Tensor, _: None) -> Tensor:
    return geometry.gradient(2, [a, b])


def _outer(site: Site, *args: Any, **kwargs: Any) -> Tensor | None:
    a, b = _operands(args, kwargs)
    return _pair(site, _plain(torch.outer), a, b, [["m"], ["n"], ["m", "n"]])


def _inner(site: Site, input: Tensor, other: Tensor) -> Tensor | None:
    if not (input.ndim and other.ndim):
        return None
    return _pair(
        site, _plain(torch.inner), input, other, tensordot_labels(input, other, [-1], [-1])
    )


def _tensordot(site: Site, a: Tensor, b: Tensor, dims: Any = 2, *more: Any) -> Tensor | None:
    dims = [dims, *more] if more else dims.tolist() if isinstance(dims, Tensor) else dims
    of_a, of_b = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    native = _plain(partial(torch.tensordot, dims=(list(of_a), list(of_b))))
    return _pair(site, native, a, b, tensordot_labels(a, b, list(of_a), list(of_b)))


def _einsum(site: Site, equation: str, *operands: Any, **_: Any) -> Any:
    tensors = operands[0] if isinstance(operands[0], list | tuple) else operands
    if len(tensors) == 1:
        return None
    labels = einsum_labels(equation, *tensors) if len(tensors) == 2 else None
    if labels is None:
        return site.unsupported("it is not a plain product of two tensors")
    return _pair(site, _plain(partial(torch.einsum, equation)), *tensors, labels)  # type: ignore[call-arg]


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
) -> Tensor | None:
    n = weight.ndim - 2
    if input.ndim not in (n + 1, n + 2) or not 1 <= n <= 3:
        return None  # torch has the better error
    options = [_each(option, n) for option in (stride, padding, dilation)]
    geometry = Convolution(*options, transposed, _each(output_padding, n), groups)  # type: ignore[call-arg, arg-type]
    batched = input.ndim == n + 2
    y = site.product(
        "conv", geometry, geometry.native, input if batched else input[None], weight, bias
    )
    return y if y is None or batched else y[0]


def _each(value: Any, n: int) -> list[int]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * n if len(values) == 1 else values


def _result(op: str, site: Site, *args: Any, **kwargs: Any) -> Any:
    in_place = site.function.endswith("_") or kwargs.get("inplace", False)
    if not (in_place and site.scope.policy is not None and op in site.scope.policy.ops):
        return site.result(op, site.original)
    # Its backward pass may need the result as it was before the rounding.
    x = args[0] if args else kwargs.pop("input")
    return x.copy_(site.result(op, lambda: site.call(x.clone(), *args[1:], **kwargs)))


def _embedding(site: Site, *args: Any, **kwargs: Any) -> Any:
    if site.scope.listener is not None:
        for table in filter(is_dense_float, [*args, *kwargs.values()]):
            site.scope.listener.lookup(site, table)
    return site.result("embedding", site.original)


def _unsupported(site: Site, *args: Any, **kwargs: Any) -> Any:
    return site.unsupported("qfast cannot see the products inside this operator")


def _spatial(*stems: str) -> str:
    return " ".join(stem.format(f"{n}d") for stem in stems for n in (1, 2, 3))


_ACTIVATIONS = """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid
    log_softmax logsigmoid mish prelu relu relu6 rrelu selu sigmoid silu softmax softmin softplus
    softshrink softsign tanh tanhshrink threshold _threshold glu expit"""
_NORMS = "batch_norm group_norm instance_norm layer_norm local_response_norm normalize rms_norm"
_POOLS = _spatial(
    "avg_pool{}", "lp_pool{}", "adaptive_avg_pool{}", "max_pool{}", "max_pool{}_with_indices",
    "adaptive_max_pool{}", "adaptive_max_pool{}_with_indices", "fractional_max_pool{}",
    "fractional_max_pool{}_with_indices",
)  # fmt: skip
_LOSSES = """binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss
    cross_entropy cross_entropy_loss ctc_loss gaussian_nll_loss hinge_embedding_loss huber_loss
    kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    multilabel_soft_margin_loss nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss
    triplet_margin_loss triplet_margin_with_distance_loss"""
_OPAQUE = """lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell bilinear
    linalg_multi_dot chain_matmul linalg_vecdot cdist kron conv_tbc matrix_power linalg_matrix_power
    _sparse_mm _sparse_addmm smm sspaddmm hspmm _int_mm _scaled_mm _scaled_mm_v2 scaled_mm
    _grouped_mm grouped_mm _scaled_grouped_mm linear_cross_entropy flex_attention
    _native_multi_head_attention _transformer_encoder_layer_fwd"""

_BY_NAMES: dict[str, Handler] = {
    "linear": _linear,
    "matmul __matmul__ __rmatmul__ linalg_matmul mm bmm mv dot vdot": _matmul,
    "addmm addmm_ addmv addmv_ baddbmm baddbmm_ addbmm addbmm_ addr addr_": _add_product,
    "outer ger": _outer,
    "inner": _inner,
    "tensordot": _tensordot,
    "einsum": _einsum,
    _spatial("conv{}"): _conv,
    _spatial("conv_transpose{}"): _conv_transpose,
    "convolution": _convolution,
    "scaled_dot_product_attention": attention.scaled_dot_product,
    "multi_head_attention_forward": attention.multi_head,
    _NORMS: partial(_result, "norm"),
    " ".join(f"{name} {name}_" for name in _ACTIVATIONS.split()): partial(_result, "activation"),
    _POOLS: partial(_result, "pooling"),
    "embedding embedding_bag": _embedding,
    _LOSSES: partial(_result, "loss"),
    _OPAQUE: _unsupported,
}
HANDLERS = {name: handler for names, handler in _BY_NAMES.items() for name in names.split()}
