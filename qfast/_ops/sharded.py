"""`quantize` of a DTensor. The result is that of the whole tensor, random bits included."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from qref._formats import STOCHASTIC_MODES, Scaled

from .._plan.dtypes import get_format
from .operator import Arguments, quantize_op


def is_dtensor(x: object) -> bool:
    # The module is slow to import, and there is no DTensor until somebody has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def round_dtensor(a: Arguments) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    x: Any = a.x
    mesh, copies = x.device_mesh, [Replicate()] * x.device_mesh.ndim
    names = ("noise", "scale", "zero_point", "tensor_scale")
    others: dict[str, Any] = {name: getattr(a, name) for name in names}
    others = {name: t.full_tensor() if is_dtensor(t) else t for name, t in others.items()}
    if a.key is not None:  # replicas must agree, whatever their own generators hold
        others["key"] = distribute_tensor(a.key, mesh, copies).to_local()

    # Partial sums are added first. Shards that cannot be rounded alone are gathered.
    uniform = all(tensor is None or tensor.ndim == 0 for tensor in others.values())
    dims = [place.dim for place in x.placements if type(place) is Shard]
    stays = [
        type(place) is Shard
        and uniform
        and dims.count(place.dim) == 1
        and _stands_alone(a, place.dim, -(-x.shape[place.dim] // mesh.size(index)))
        for index, place in enumerate(x.placements)
    ]
    places = [
        place if alone else Replicate() for place, alone in zip(x.placements, stays, strict=True)
    ]
    offset = a.offset
    for index, place in enumerate(places):
        if place == Shard(0):
            rows = -(-x.shape[0] // mesh.size(index)) * mesh.get_local_rank(index)
            offset += rows * math.prod(x.shape[1:])

    local = x.redistribute(mesh, places).to_local()
    rounded = quantize_op(*a._replace(x=local, offset=offset, **others))
    result = DTensor.from_local(rounded, mesh, places, shape=x.shape, stride=x.stride())
    return result.redistribute(mesh, [Replicate() if p.is_partial() else p for p in x.placements])


def _stands_alone(a: Arguments, dim: int, length: int) -> bool:
    """Whether shards of this length along `dim` hold whole blocks, and whole runs of a stream."""
    if a.rounding in STOCHASTIC_MODES and dim != 0:
        return False
    fmt = get_format(a.fmt)
    if not isinstance(fmt, Scaled):
        return True
    if fmt._rule._has_tensor_scale and a.tensor_scale is None:
        return False
    return length % fmt._block_shape(a.x.shape, a.axis)[dim] == 0


def local_part(x: Tensor) -> Tensor:
    return x.to_local() if is_dtensor(x) else x  # type: ignore[attr-defined]


def summed(x: Any) -> Tensor:
    """With the partial sums of a DTensor added."""
    if not is_dtensor(x):
        return x
    from torch.distributed.tensor import Replicate

    return x.redistribute(placements=[Replicate() if p.is_partial() else p for p in x.placements])


def on_any_rank(flag: Tensor, beside: Tensor) -> Tensor:
    """Whether a bool is set on any rank that has a part of `beside`."""
    if not is_dtensor(beside):
        return flag
    from torch.distributed.tensor import DTensor, Partial

    mesh = beside.device_mesh  # type: ignore[attr-defined]
    count = DTensor.from_local(flag.to(torch.int32), mesh, [Partial()] * mesh.ndim)
    return count.full_tensor() > 0
