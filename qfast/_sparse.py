"""Sparse COO and CSR tensors. The result is that of the dense tensor, random bits included."""

import torch

from qref._formats import short_name

from ._call import Call
from ._dense import Extras, round_tensor, row_major_strides
from ._extent import has_zero
from ._loader import native

SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr)


def check_sparse(call: Call) -> None:
    fmt = call.options.fmt
    if not call.elementwise:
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
    rounded = round_tensor(call, values, dtype, Extras(noise=noise))
    if x.is_sparse:
        return torch.sparse_coo_tensor(
            x.indices().clone(), rounded, x.shape, is_coalesced=True, check_invariants=False
        )
    rows, columns = x.crow_indices().clone(), x.col_indices().clone()
    return torch.sparse_csr_tensor(rows, columns, rounded, x.shape, check_invariants=False)


def _indices(x: torch.Tensor) -> torch.Tensor:
    """A row for each sparse or batch dimension, and a column for each entry."""
    return (x if x.is_sparse else x.to_sparse_coo())._indices().long()


def _seeded_noise(call: Call, x: torch.Tensor, key: int, offset: int) -> torch.Tensor:
    indices = _indices(x)
    strides = torch.tensor(row_major_strides(x.shape)[: len(indices)], device="cpu").long()
    within_entry = torch.arange(x.shape[len(indices) :].numel(), device="cpu")
    elements = ((indices * strides[:, None]).sum(0)[:, None] + within_entry + offset).contiguous()
    words = torch.empty_like(elements, dtype=torch.int32)
    native.words_at(call.backend, key, elements.data_ptr(), elements.numel(), words.data_ptr())
    return words >> (32 - call.options.random_bits)
