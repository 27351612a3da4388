"""The casts of a KV cache, which rounds each head's vector of each token as if it were alone."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from qfast._ops.quantize import quantize
from qfast._training.casts.cast import Cast, is_stochastic
from qfast._training.casts.function import straight_through
from qref._formats import Scaled

_library = torch.library.Library("qfast", "FRAGMENT")
# An operator, so that a compiler does not unroll the loop.
_library.define(
    "quantize_rows(Tensor x, str fmt, str rounding, str overflow, int random_bits, Tensor? noise, "
    "ScalarType dtype) -> Tensor"
)


def by_token(cast: Cast | None) -> Cast | None:
    """`cast`, with no scale that it would take from more than one line of the last dimension."""
    if cast is None or not isinstance(cast.fmt, Scaled):
        return cast
    fmt = cast.fmt
    if isinstance(fmt.block, tuple) or fmt.block in ("tensor", "channel"):
        block = fmt.block[1] if isinstance(fmt.block, tuple) else "axis"
        cast = cast._with("fmt", dataclasses.replace(fmt, block=block))
    takes_its_own = fmt._rule._has_tensor_scale and cast.tensor_scale is None
    return _EachRow.of(cast) if takes_its_own else cast


class _EachRow(Cast):
    """Gives each line of the last dimension its own tensor scale. No kernel takes several, so it
    makes a call for each."""

    @staticmethod
    def of(cast: Cast) -> Cast:
        each = object.__new__(_EachRow)
        vars(each).update(vars(cast), axis=-1)
        return each

    def _with(self, option: str, value: Any) -> Cast:
        """A layout asks only for blocks along the last dimension, which it has already."""
        return self

    def __call__(self, x: Tensor, **overrides: Any) -> Tensor:
        given, noise = self._arguments() | overrides, None
        if is_stochastic(self) and given["rounding"] == self.rounding:
            source = {} if given["generator"] is None else {"generator": given["generator"]}
            if "seed" in given:
                source = {"generator": torch.Generator(x.device).manual_seed(given["seed"])}
            noise = torch.randint(1 << 32, x.shape, device=x.device, **source)
        options = (str(self.fmt), given["rounding"], given["overflow"], self.random_bits, noise)
        y = torch.ops.qfast.quantize_rows(x.detach(), *options, given["dtype"] or x.dtype)
        return straight_through(x, y)


def _quantize_rows(
    x: Tensor,
    fmt: str,
    rounding: str,
    overflow: str,
    random_bits: int,
    noise: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    if not x.numel():
        return x.new_empty(x.shape, dtype=dtype)
    rows = x.reshape(-1, x.shape[-1]).unbind()
    draws = [None] * len(rows) if noise is None else noise.reshape(len(rows), -1).unbind()
    options: dict[str, Any] = {"overflow": overflow, "random_bits": random_bits, "dtype": dtype}
    each = zip(rows, draws, strict=True)
    rounded = [quantize(row, fmt, rounding, noise=words, **options) for row, words in each]
    return torch.stack(rounded).view(x.shape)


def _fake(x: Tensor, *options: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=options[-1])


_library.impl("quantize_rows", _quantize_rows, "CompositeExplicitAutograd")
torch.library.register_fake("qfast::quantize_rows", _fake, lib=_library)
