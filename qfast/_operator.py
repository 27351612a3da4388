"""torch.ops.qfast.quantize: the rounding as autograd, the compiler and tracers see it."""

from typing import Any

import torch
from torch import Tensor

from qref._formats import STOCHASTIC_MODES, check_seed

from ._call import Call, prepare
from ._dense import round_tensor
from ._randomness import check_noise, key_of
from ._sparse import SPARSE_LAYOUTS, check_sparse, round_sparse

_library = torch.library.Library("qfast", "DEF")

# The operator is pure: a stochastic mode takes its Philox key or its noise as a tensor.
_library.define(
    "quantize(Tensor x, str fmt, str rounding, str overflow, int random_bits, Tensor? key, "
    "SymInt offset, Tensor? noise, ScalarType dtype) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
quantize_op = torch.ops.qfast.quantize.default


def check_tensors(call: Call, x: Tensor, noise: Any) -> None:
    if x.is_nested or (x.layout != torch.strided and x.layout not in SPARSE_LAYOUTS):
        kind = "a nested tensor" if x.is_nested else x.layout
        raise TypeError(f"the input must be strided, sparse COO or sparse CSR, got {kind}")
    if not (x.is_cpu or x.is_meta):
        raise ValueError(f"the input is on {x.device}, and qfast has kernels for the CPU only")
    if x.layout != torch.strided:
        check_sparse(call)
    if noise is None:
        return
    if not isinstance(noise, Tensor) or noise.layout != torch.strided or noise.is_nested:
        raise TypeError(f"noise must be a strided tensor of integers, got {type(noise).__name__}")
    check_noise(noise, x.shape)
    if noise.device != x.device:
        raise ValueError(f"noise is on {noise.device}, but the input is on {x.device}")


def _checked(x: Tensor, *arguments: Any) -> Call:
    fmt, rounding, overflow, random_bits, key, _, noise, dtype = arguments
    call = prepare(fmt, rounding, overflow, random_bits, x.dtype, dtype)
    check_tensors(call, x, noise)
    if call.stochastic and key is None and noise is None:
        raise ValueError(f"rounding={rounding!r} needs a key or noise")
    return call


def _run(x: Tensor, *arguments: Any) -> Tensor:
    call = _checked(x, *arguments)
    key, offset, noise, dtype = arguments[-4:]
    check_seed(None, offset)
    seed = 0 if key is None else key_of(key)
    if x.layout == torch.strided:
        return round_tensor(call, x, dtype, seed, offset, noise, None)
    return round_sparse(call, x, dtype, seed, offset, noise)


def _fake(x: Tensor, *arguments: Any) -> Tensor:
    _checked(x, *arguments)
    return torch.empty_like(x, dtype=arguments[-1])


def _vmap(info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int | None]:
    x, fmt, rounding, overflow, random_bits, key, offset, noise, dtype = arguments
    x_dim, key_dim, noise_dim = in_dims[0], in_dims[5], in_dims[7]

    def batch_first(tensor: Tensor, dim: int | None) -> Tensor:
        return (
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        )

    def run(x: Tensor, key: Tensor | None, noise: Tensor | None) -> Tensor:
        result: Tensor = quantize_op(
            x, fmt, rounding, overflow, random_bits, key, offset, noise, dtype
        )
        return result

    x = batch_first(x, x_dim)
    if noise is not None:
        return run(x, None, batch_first(noise, noise_dim)), 0
    if rounding not in STOCHASTIC_MODES:
        return run(x, None, None), 0
    if info.batch_size == 0:
        return x.to(dtype, copy=True), 0
    # Each sample counts its elements from zero, as it would alone.
    samples = zip(x, batch_first(key, key_dim), strict=True)
    return torch.stack([run(sample, sample_key, None) for sample, sample_key in samples]), 0


class StraightThrough(torch.autograd.Function):
    """The derivative is 1, backward and forward. torch.func needs to meet this class itself."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        result: Tensor = quantize_op(*arguments)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.dtype = output.dtype

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd itself casts the gradient to the input's dtype.
        return (gradients[0], *[None] * 8)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[0].to(ctx.dtype, copy=True)


_library.impl("quantize", _run, "CompositeExplicitAutograd")
torch.library.register_fake(quantize_op, _fake, lib=_library)
torch.library.register_vmap(quantize_op, _vmap, lib=_library)
torch.library.register_autograd(quantize_op, StraightThrough.backward, lib=_library)
