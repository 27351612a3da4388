"""Sparse COO and CSR tensors. The result is that of the dense tensor, random bits included."""

import torch

from qref._formats import Format, Scaled, short_name

from .._backends.call import Call, Extras
from .._plan.extent import has_zero
from .._plan.geometry import row_major_strides
from .._torch import stored_indices

SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr)


def check_sparse(fmt: Format, given_scales: bool) -> None:
    if given_scales or isinstance(fmt, Scaled):
        raise ValueError(
            "a sparse tensor cannot have scales. Use to_dense(), or round its values()"
        )
    if not has_zero(fmt):
        raise ValueError(f"{short_name(fmt)} has no zero, so no result is sparse. Use to_dense()")


def round_sparse(call: Call, x: torch.Tensor, dtype: torch.dtype, extras: Extras) -> torch.Tensor:
    key, offset, noise = extras[:3]
    # Entries with one index are one number, their sum, which must be rounded once.
    x = x.coalesce() if x.is_sparse else x
    values = x.values().detach()
    if not call.stochastic:
        noise = None
    elif noise is not None:
        noise = noise[tuple(_indices(x))].reshape(values.shape)
    else:
        noise = _seeded_noise(call, x, key, offset).reshape(values.shape)
    rounded = call.round(values, dtype, Extras(noise=noise))
    if x.is_sparse:
        return torch.sparse_coo_tensor(
            x.indices().clone(), rounded, x.shape, is_coalesced=True, check_invariants=False
        )
    rows, columns = x.crow_indices().clone(), x.col_indices().clone()
    return torch.sparse_csr_tensor(rows, columns, rounded, x.shape, check_invariants=False)


def _indices(x: torch.Tensor) -> torch.Tensor:
    """A row for each sparse or batch dimension, and a column for each entry."""
    return stored_indices(x if x.is_sparse else x.to_sparse_coo()).long()


def _seeded_noise(
    call: Call, x: torch.Tensor, key: int | torch.Tensor, offset: int
) -> torch.Tensor:
    indices = _indices(x)
    first = indices.new_full(indices.shape[1:], offset)
    for row, stride in zip(indices, row_major_strides(x.shape), strict=False):
        first += row * stride
    within_entry = torch.arange(x.shape[len(indices) :].numel(), device=x.device)
    return call.words_at(first[:, None] + within_entry, key) >> (32 - call.options.random_bits)
