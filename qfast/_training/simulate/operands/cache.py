"""`WeightCache`: keeps each parameter's rounded copy until the parameter changes."""

import ctypes
import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim.optimizer import register_optimizer_step_post_hook

from qfast._backends.choice import CPU
from qfast._ops.affine import as_tensor
from qfast._torch import base_of, is_plain, not_compiled, raw_stream, unobserved, version_of
from qfast._training.casts.cast import GIVEN, Cast, is_stochastic
from qfast._training.casts.stateful import Static

from .layout import Dims

Rounded = TypeVar("Rounded")
Rounding = Callable[[Cast, Tensor, Dims], Rounded]

_SAMPLED = 16


def can_cache(cast: Cast | None) -> bool:
    """Whether its results can be reused. A function may be random or have state, and reading a
    scale on a device would wait for that device."""
    if cast is None or cast.fmt is None or is_stochastic(cast):
        return False
    if cast._state is not None:  # once it is calibrated, it runs as an ordinary cast
        return isinstance(cast._state, Static)
    given = (x for x in (cast.scale, cast.zero_point, cast.tensor_scale) if isinstance(x, Tensor))
    return all(is_plain(x) and x.is_cpu for x in given)


class _Copies:
    """The rounded parts of one parameter, which together have no more elements than it does.

    It refers to neither the parameter nor its memory, so that both can be freed.
    """

    __slots__ = ("__weakref__", "identity", "parts", "room", "version")

    def __init__(self, parameter: Tensor) -> None:
        # The dict identifies the parameter. An id can be reused, and `swap_tensors` refuses a
        # tensor that has a weak reference.
        self.identity, self.version = vars(parameter), version_of(parameter)
        self.room = parameter.numel()
        self.parts: dict[tuple[Any, ...], _Part] = {}


class _Part:
    """A rounded operand, and the values that it came from which no version counter guards."""

    __slots__ = ("cast", "rounded", "sample", "seen")

    def __init__(self, cast: Cast, x: Tensor) -> None:
        self.cast = cast  # kept alive, since the part is found by the cast's id
        self.sample = _sample_of(x)
        self.seen = self.look()
        self.rounded: Any = None

    def look(self) -> object:
        """Call it only while the operand is at the address that it had."""
        cast = self.cast
        if cast.scale is cast.zero_point is cast.tensor_scale is None:
            return self.sample.tobytes()
        return self.sample.tobytes(), *[_values(getattr(cast, name)) for name in GIVEN]


class WeightCache:
    def __init__(self) -> None:
        # By storage, and then by the parameter's offset in it.
        self._copies: WeakKeyDictionary[Any, dict[Any, _Copies]] = WeakKeyDictionary()
        self._latest: WeakValueDictionary[int, _Copies] = WeakValueDictionary()  # by identity
        self._has_kept = self._has_refused = self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle starts empty."""
        return WeightCache, ()

    def clear(self) -> None:
        self._copies.clear()

    def check(self) -> None:
        """Warns once if weights have been rounded, and none could be kept."""
        if self._has_refused and not (self._has_kept or self._has_warned):
            self._has_warned = True
            warnings.warn(
                "cache_weights=True has kept nothing. It keeps only parameters and views of them, "
                "unless they were made under torch.inference_mode(), or a tracer is running",
                stacklevel=2,
            )

    def get(self, rounding: Rounding[Rounded], cast: Cast, x: Tensor, dims: Dims) -> Rounded:
        """`rounding(cast, x, dims)`, from an earlier call if possible. Nobody may write to it."""
        parameter = base_of(x)
        plain = type(parameter) is Parameter and is_plain(x)
        if plain and not torch.is_grad_enabled() and unobserved():
            return self.get_part(rounding, cast, x, dims, parameter)
        return self._refuse(rounding, cast, x, dims)

    def get_part(
        self, rounding: Rounding[Rounded], cast: Cast, x: Tensor, dims: Dims, parameter: Tensor
    ) -> Rounded:
        """`get` for all or part of a plain parameter, while no gradient or trace is recorded."""
        stream = None  # another one might read a copy before it was written
        if x.is_cuda:
            if torch.cuda.is_current_stream_capturing():
                return self._refuse(rounding, cast, x, dims)
            stream = raw_stream(x.device)
        if x.is_inference():  # it has no version counter
            return self._refuse(rounding, cast, x, dims)
        storage, offset = x.untyped_storage(), parameter.storage_offset()
        in_storage = self._copies.get(storage) or self._copies.setdefault(storage, {})
        copies = in_storage.get(offset)
        same = copies is not None and copies.identity is vars(parameter)
        if copies is None or not same or copies.version != version_of(parameter):
            copies = in_storage[offset] = self._start_again(parameter)
        key = (x.data_ptr(), x.shape, x.stride(), x.dtype, rounding, id(cast), dims, stream)
        part = copies.parts.get(key)
        if part is not None:
            if part.look() == part.seen:
                return part.rounded
            copies = in_storage[offset] = self._start_again(parameter)
        if not (0 < x.numel() <= copies.room and can_cache(cast)):
            return self._refuse(rounding, cast, x, dims)
        _follow_optimizers().add(self)
        part = _Part(cast, x)
        part.rounded = rounding(cast, x, dims)
        copies.parts[key], self._has_kept = part, True
        copies.room -= x.numel()
        return part.rounded

    def _start_again(self, parameter: Tensor) -> _Copies:
        """Also drops the copies of any memory that the parameter has left. It may come back to that
        memory, and its version does not count the writes in between."""
        copies = _Copies(parameter)
        if (earlier := self._latest.get(id(copies.identity))) is not None:
            earlier.parts, earlier.version = {}, -1
        self._latest[id(copies.identity)] = copies
        return copies

    def _refuse(self, rounding: Rounding[Rounded], cast: Cast, x: Tensor, dims: Dims) -> Rounded:
        self._has_refused = True
        return rounding(cast, x, dims)


def _sample_of(x: Tensor) -> Any:
    """A few elements spread over a CPU tensor, as an array that does not keep its memory alive.

    torch does not count a write through `.data`, which is how PEFT merges an adapter. The sample
    shows one that changes most elements.
    """
    if not x.is_cpu:
        return np.empty(0)
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    memory: Any = (ctypes.c_char * (span * x.itemsize)).from_address(x.data_ptr())
    step = max(span // _SAMPLED, 1)
    while math.gcd(step, span) > 1:  # or they might all be in one column
        step += 1
    return np.frombuffer(memory, f"u{x.itemsize}")[::step]


def _values(given: Any) -> Any:
    """A scale or a zero point as it is now. A tensor or an array may be changed in place."""
    if given is None or isinstance(given, int | float):
        return given
    x: Any = as_tensor("scale", given, CPU)
    return x.shape, x.detach().double().numpy().tobytes()


@cache
def _follow_optimizers() -> "WeakSet[WeightCache]":
    """The caches that any optimizer's step empties, from now on.

    Fused optimizers leave version counters alone, and sharded ones update other tensors than those
    that the model multiplies by.
    """
    caches: WeakSet[WeightCache] = WeakSet()

    def clear_all(*_: object) -> None:
        for each in list(caches):
            each.clear()

    register_optimizer_step_post_hook(not_compiled(clear_all))
    return caches
