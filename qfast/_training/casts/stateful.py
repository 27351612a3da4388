"""`Static`, `Delayed` and `Learned`: how a cast's scale is found. They hold no state themselves."""

import warnings
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NoReturn

from torch.compiler import is_exporting

from qfast._ops.tracing import is_tracing
from qfast._torch import evaluated_while_tracing
from qref._formats import (
    Format,
    Posit,
    Scaled,
    check_choice,
    check_int,
    check_tensor_scale,
    display_name,
)


@dataclass(frozen=True)
class Stateful:
    sync: bool = field(default=True, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        for name in ("sync", "scale_gradient"):
            if not isinstance(value := getattr(self, name, False), bool):
                raise TypeError(f"{name} must be True or False, got {value!r}")

    def _resolve(self, *_: object) -> NoReturn:
        """A cast asks its state this for each tensor, and here has been bound to none."""
        raise ValueError(
            f"a Cast keeps no state for {self!r}, so it cannot be called alone. Put it in a "
            "qfast.nn.Quantizer or in a Policy"
        )


@dataclass(frozen=True)
class Static(Stateful):
    """A scale that `calibrate` sets, and that then stays as it is.

    The format's largest value stands for the greatest magnitude that calibration saw ("max"), for a
    percentile of the magnitudes ("percentile", by default 99.99), or for whichever limit gives the
    least squared error ("mse"). With `sync`, the ranks of torch.distributed pool what they saw.
    """

    method: str = "max"
    percentile: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("method", self.method, ("max", "percentile", "mse"))
        given = self.percentile
        if self.method != "percentile":
            if given is not None:
                raise ValueError(f"Static({self.method!r}) takes no percentile")
            return
        given = 99.99 if given is None else given
        if not isinstance(given, Real) or isinstance(given, bool):
            raise TypeError(f"the percentile must be a number, got {given!r}")
        if not 0 < given <= 100:
            raise ValueError(f"the percentile must be above 0 and at most 100, got {given}")
        object.__setattr__(self, "percentile", float(given))

    def __repr__(self) -> str:
        return f"Static({self.method!r}{f', {self.percentile}' if self.percentile else ''})"


@dataclass(frozen=True)
class Delayed(Stateful):
    """A scale from the greatest amax of the last `steps` steps, as in Transformer Engine.

    Only training mode adds to the history. Until there is one, a tensor's own amax is used. With
    `sync`, each step's amax is the greatest among the ranks of torch.distributed.
    """

    steps: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "steps", check_int("steps", self.steps, 1, 2**20))


@dataclass(frozen=True)
class Learned(Stateful):
    """A scale that is a parameter, trained by learned step size quantization.

    It starts at 2 mean|x| / sqrt(qmax). What it clips gets no gradient. `scale_gradient` divides
    its own gradient by sqrt(x.numel() * qmax), which suits SGD. With `sync`, the ranks of
    torch.distributed average its start and its gradient.
    """

    scale_gradient: bool = field(default=False, kw_only=True)

    def __repr__(self) -> str:
        return f"Learned({'scale_gradient=True' * self.scale_gradient})"


for _kind in (Static, Delayed, Learned):
    _kind.__module__ = "qfast"


@evaluated_while_tracing  # the compiler of torch 2.10 always says that it is exporting
def is_frozen() -> bool:
    """A graph that is stored cannot reach any state, so it gets each scale as it now is."""
    return is_exporting() or is_tracing()


def state_among(fmt: Format, options: dict[str, Any]) -> Stateful | None:
    """The scale with state among a cast's options, checked against the others."""
    for name, value in options.items():
        if isinstance(value, type) and issubclass(value, Stateful):
            raise TypeError(f"{name} is the class {value.__name__}. Write {value.__name__}()")
    scale, whole, zero_point = map(options.get, ("scale", "tensor_scale", "zero_point"))
    if isinstance(whole, Stateful):
        check_tensor_scale(fmt)
        if isinstance(whole, Learned) or getattr(whole, "method", "") == "mse":
            raise ValueError(
                f"a tensor_scale cannot be {whole!r}: the block scales make up for most changes "
                "to it. Use Static('max'), Static('percentile') or Delayed()"
            )
    if not isinstance(scale, Stateful):
        return whole if isinstance(whole, Stateful) else None
    if isinstance(fmt, Scaled):
        option = "tensor_scale=" if fmt._rule._has_tensor_scale else "it with the format's element"
        raise ValueError(
            f"{display_name(fmt)} has scales of its own, so it takes no scale={scale!r}. "
            f"Give {option}"
        )
    if options.get("block") is not None:
        raise ValueError(f"{scale!r} is one scale for a whole tensor, so it takes no block")
    if not isinstance(zero_point, Real | None):
        raise TypeError(f"with {scale!r}, zero_point must be one number, got {zero_point!r}")
    if not fmt.max > (zero_point or 0):
        raise ValueError(f"{scale!r} needs a format that reaches above its zero")
    if fmt.max > 2**64:
        raise ValueError(
            f"{scale!r} maps a limit to the format's largest value, and that of "
            f"{display_name(fmt)} is past 2^64, where x / scale could overflow float32. "
            "Give a number as the scale, or none"
        )
    if isinstance(fmt, Posit):
        warnings.warn(
            f"{scale!r} moves the largest values toward the end of {display_name(fmt)}'s range, "
            "where a posit is coarsest. A number as the scale, that brings them near 1, loses less",
            stacklevel=3,
        )
    return scale


def refuse_learned(role: str, cast: Any, reason: str) -> None:
    if cast is not None and isinstance(cast.scale, Learned):
        raise ValueError(
            f"{role}: its scale cannot be Learned, since {reason}. Use Delayed or Static"
        )
