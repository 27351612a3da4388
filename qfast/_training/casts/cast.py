"""`Cast`: a format and its rounding options, as one frozen value."""

import math
import warnings
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qfast._backends.call import NO_EXTRAS, Extras
from qfast._backends.choice import CPU
from qfast._backends.prepare import checked_plan, prepare, task_for
from qfast._ops.affine import as_tensor, checked_extras
from qfast._ops.quantize import quantize
from qfast._ops.randomness import draw_key
from qfast._plan.dtypes import FormatSpec, get_format
from qfast._torch import increment_versions, is_plain, unobserved
from qref._formats import (
    STOCHASTIC_MODES,
    Format,
    Scaled,
    check_axis,
    check_given_block,
    check_rounding,
    check_tensor_scale,
    display_name,
)

from .stateful import Stateful, state_among

GIVEN = ("scale", "zero_point", "tensor_scale")  # the options that may be tensors

_DEFAULTS: dict[str, Any] = {
    "overflow": "standard",
    "axis": -1,
    "scale": None,
    "zero_point": None,
    "random_bits": 32,
    "generator": None,
    "dtype": None,
    "block": None,
    "tensor_scale": None,
}


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Cast:
    """A format and the options to round to it with. `cast(x)` calls `quantize` with them.

    The options are `overflow`, `axis`, `scale`, `zero_point`, `block`, `tensor_scale`,
    `random_bits`, `generator` and `dtype`. Whatever takes a cast also takes a bare format or spec.

    In a `Policy` or a `Quantizer`, the scale or the tensor scale may be `Static`, `Delayed` or
    `Learned`. Finite values then saturate, unless `overflow` is given.

    Two casts are equal if their arguments are. Tensors and arrays are compared by their values.
    """

    fmt: Format
    rounding: str
    overflow: str
    axis: int
    scale: Any
    zero_point: Any
    random_bits: int
    generator: torch.Generator | None
    dtype: torch.dtype | None
    # A pickle from version 0.1.0 has none of these.
    block: int | None = None
    tensor_scale: Any = None
    # Any scale with state, or once that is bound to an operand, a `state.binding.Operand`.
    _state: ClassVar[Any] = None

    def __init__(self, fmt: FormatSpec, rounding: str = "nearest_even", **options: Any) -> None:
        for name in options:
            if name in ("seed", "noise", "offset"):
                raise ValueError(
                    f"a Cast takes no {name}, which would give each step the same random bits. "
                    "Give it a generator, or call torch.manual_seed"
                )
            if name not in _DEFAULTS:
                raise TypeError(f"a Cast has no option {name!r}. It has: {', '.join(_DEFAULTS)}")
        vars(self).update(
            _DEFAULTS | options, fmt=get_format(fmt), rounding=check_rounding(rounding)
        )
        if (state := state_among(self.fmt, options)) is not None:
            vars(self)["_state"] = state
            if self.scale is state and self.fmt.has_infinity and "overflow" not in options:
                vars(self)["overflow"] = "saturate_finite"
        self._check()

    def _check(self) -> None:
        check_axis(self.axis)
        if not isinstance(self.generator, torch.Generator | None):
            raise TypeError(f"generator must be a torch.Generator, got {self.generator!r}")
        if not isinstance(self.dtype, torch.dtype | None):
            raise TypeError(f"dtype must be a torch.dtype, got {self.dtype!r}")
        options = (self.fmt, self.rounding, self.overflow, self.random_bits)
        task = task_for(self.scale, self.zero_point)
        checked_plan(*options, torch.float32, self.dtype or torch.float32, task)
        # A tensor's values can change later, so they are checked on each call instead.
        given = {name: getattr(self, name) for name in GIVEN}
        known = {
            name: as_tensor(name, value, CPU)
            for name, value in given.items()
            if not (isinstance(value, Tensor) or value is self._state)
        }
        if self.block is not None:
            vars(self)["block"] = check_given_block(self.block, self.fmt, task is not None)
        if self.tensor_scale is not None:
            check_tensor_scale(self.fmt)
            if math.prod(shape := getattr(self.tensor_scale, "shape", ())) != 1:
                raise ValueError(f"tensor_scale must be one number, got shape {tuple(shape)}")
        checked_extras(self.fmt, True, Extras(**known))  # type: ignore[arg-type]

    def __call__(self, x: Tensor, **overrides: Any) -> Tensor:
        """Round `x`. Any keyword argument of `quantize` takes the place of the cast's own."""
        if self._state is not None:
            cast = self._for(x) if overrides.get(self._stateful_option()) is None else self
            return quantize(x, **cast._arguments() | overrides)
        if overrides:
            return quantize(x, **self._arguments() | overrides)
        return quantize(
            x,
            self.fmt,
            self.rounding,
            overflow=self.overflow,
            axis=self.axis,
            scale=self.scale,
            zero_point=self.zero_point,
            block=self.block,
            tensor_scale=self.tensor_scale,
            random_bits=self.random_bits,
            generator=self.generator,
            dtype=self.dtype,
        )

    def _for(self, x: Tensor, records: bool = True) -> "Cast":
        """The cast with no state that rounds `x`. With `records`, the state takes note of `x`."""
        return self if self._state is None else self._state._resolve(self, x, records)

    def _stateful_option(self) -> str:
        return "scale" if self.tensor_scale is None else "tensor_scale"

    def _given(self, scale: Any) -> "Cast":
        """With this in the place of the scale that has state."""
        cast = self._with(self._stateful_option(), scale)
        object.__setattr__(cast, "_state", None)
        return cast

    def _into(self, x: Tensor, out: Tensor | None, seed: int | None = None) -> Tensor:
        """Rounds into `out`, or into a new tensor if that is None. It records no gradient.

        `out` must be `x` itself or not overlap it. This is the fast path for many small calls,
        where the checks of `quantize` cost more than the rounding.
        """
        simple = self.scale is None and self.zero_point is None and not isinstance(self.fmt, Scaled)
        like = x if out is None else out
        plain = simple and is_plain(x) and (like is x or is_plain(like))
        if not (plain and like.is_contiguous() and unobserved()):
            if out is None and seed is None and self.dtype is None:
                return self(x)
            return self(x, out=out, dtype=like.dtype, seed=seed)
        dtype, device, extras = like.dtype, x.device, NO_EXTRAS
        call = prepare(
            self.fmt, self.rounding, self.overflow, self.random_bits, x.dtype, dtype, None, device
        )
        if call.stochastic:
            extras = Extras(draw_key(self.generator, seed, device))
        if out is not None:
            increment_versions((out,))
        return call.round(x, dtype, extras, out)

    def _arguments(self) -> dict[str, Any]:
        return {
            "fmt": self.fmt,
            "rounding": self.rounding,
            "overflow": self.overflow,
            "axis": self.axis,
            "scale": self.scale,
            "zero_point": self.zero_point,
            "random_bits": self.random_bits,
            "generator": self.generator,
            "dtype": self.dtype,
            "block": self.block,
            "tensor_scale": self.tensor_scale,
        }

    def _with(self, option: str, value: Any) -> "Cast":
        """A copy with one option replaced. It skips `__init__`, whose checks cannot be traced."""
        cast = object.__new__(Cast)
        if not is_dynamo_compiling():
            vars(cast).update(vars(self), **{option: value})
            return cast
        for name, each in (self._arguments() | {"_state": self._state} | {option: value}).items():
            object.__setattr__(cast, name, each)
        return cast

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Cast):
            return NotImplemented
        return self._fixed_options() == other._fixed_options() and all(
            _same_values(getattr(self, name), getattr(other, name)) for name in GIVEN
        )

    def __hash__(self) -> int:
        return hash(self._fixed_options())

    def _fixed_options(self) -> tuple[Any, ...]:
        """All but the scales and the zero point, whose values may change in place."""
        rounding = (self.rounding, self.overflow, self.random_bits, self.generator)
        return self.fmt, self.axis, self.dtype, self.block, *rounding

    def __repr__(self) -> str:
        parts = [repr(display_name(self.fmt))]
        parts += [repr(self.rounding)] * (self.rounding != "nearest_even")
        for field in fields(self)[2:]:
            value = getattr(self, field.name)
            if isinstance(value, Tensor):
                parts.append(f"{field.name}=<tensor of shape {tuple(value.shape)}>")
            elif value is not _DEFAULTS[field.name] and str(value) != str(_DEFAULTS[field.name]):
                parts.append(f"{field.name}={value!r}")
        return f"Cast({', '.join(parts)})"


Cast.__module__ = "qfast"

CastSpec = Cast | FormatSpec

UNROUNDED = Cast("float64")  # it changes no value of any dtype


def _same_values(first: Any, second: Any) -> bool:
    """Compares scales or zero points, whatever their dtypes and devices.

    Shapes must match, unless both have one element. A tensor whose values cannot simply be read,
    such as a meta tensor or a DTensor, equals only itself.
    """
    if first is second or first is None or second is None:
        return first is second
    if isinstance(first, Stateful) or isinstance(second, Stateful):
        return type(first) is type(second) and first == second
    if isinstance(first, int | float) and isinstance(second, int | float):
        return first == second
    a: Any = as_tensor("scale", first, CPU)
    b: Any = as_tensor("scale", second, CPU)
    if not (is_plain(a) and is_plain(b)):
        return False
    a, b = (x.detach().cpu().double() for x in (a, b))
    return a.item() == b.item() if a.numel() == b.numel() == 1 else torch.equal(a, b)


def call(cast: Cast, x: Tensor, **overrides: Any) -> Tensor:
    """`cast(x)`, for code that may be compiled. torch 2.10 and 2.11 hash an object that is called,
    which fails for a cast that was made while tracing."""
    return type(cast).__call__(cast, x, **overrides)


def as_cast(role: str, spec: CastSpec | None, keeps_dtype: bool = True) -> Cast | None:
    try:
        cast = spec if spec is None or isinstance(spec, Cast) else Cast(spec)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{role}: {error}") from None
    if keeps_dtype and cast is not None and cast.dtype is not None:
        raise ValueError(f"{role}: this tensor keeps its dtype, so its Cast takes no dtype")
    return cast


def refuse_state(role: str, cast: Cast | None, holder: str) -> None:
    if cast is not None and cast._state is not None:
        raise ValueError(
            f"{role}: {holder} keeps no state for {cast._state!r}, which works in a Policy under "
            "simulate, or in a Quantizer. Give a number, or use a Scaled format"
        )


def warn_if_unsigned(role: str, cast: Cast | None) -> None:
    """Warns if a cast of weights has no negative values, since weights are rarely all positive."""
    if cast is None or (isinstance(cast.fmt, Scaled) and cast.fmt._rule._has_zero_point):
        return
    if cast.fmt.min >= 0 and cast.zero_point is None:
        warnings.warn(
            f"{role}: {display_name(cast.fmt)} has no negative values, so every negative weight is "
            "lost. Use a signed format, the rule 'minmax', or an unscaled format with a zero_point",
            stacklevel=3,
        )


def is_stochastic(cast: Cast | None) -> bool:
    return cast is not None and cast.rounding in STOCHASTIC_MODES


def round_maybe_sparse(cast: Cast, x: Tensor, **overrides: Any) -> Tensor:
    """Gradients and optimizer states can be sparse. `quantize` cannot scale a sparse tensor, so
    that case goes through a dense one."""
    scaled = isinstance(cast.fmt, Scaled) or cast.scale is not None
    if torch.compiler.is_compiling() or x.layout == torch.strided or not scaled:
        return call(cast, x, **overrides)
    return cast(x.to_dense(), **overrides).sparse_mask(x.coalesce() if x.is_sparse else x)
