"""`FunctionCast`: a user's `function(tensor, axis)` in the place of a cast."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qfast._torch import transforms_active
from qfast._training.text_table import printable

from .cast import _DEFAULTS, Cast, CastSpec, as_cast

Function = Callable[[Tensor, int], Tensor]


class FunctionCast(Cast):
    """Its `fmt` is None, since nothing is known of its values. It equals its function."""

    function: Function
    role: str
    module: str | None  # the name of the module that it rounds in, for errors

    def __init__(self, function: Function, role: str, module: str | None = None) -> None:
        for name, value in (("function", function), ("role", role), ("module", module)):
            object.__setattr__(self, name, value)

    @property
    def name(self) -> str:
        function = getattr(self.function, "func", self.function)  # of a `partial`
        return printable(getattr(function, "__name__", type(function).__name__))

    def __call__(self, x: Tensor, **overrides: Any) -> Tensor:
        if overrides:
            raise TypeError(f"{self!r} takes no options, got {', '.join(overrides)}")
        device = "cpu" if x.is_meta else x.device.type
        try:
            with torch.no_grad(), torch.autocast(device, enabled=False):
                # A copy, since `x` may be a weight or a saved input, and the function may write.
                y = self.function(x.detach().clone(), self.axis)
        except Exception as error:
            error.add_note(f"This came from {self._place()}")
            raise
        if not isinstance(y, Tensor):
            raise TypeError(f"{self._place()} must return a tensor, got {type(y).__name__}")
        if y.shape != x.shape:
            raise self._changed("shape", tuple(x.shape), tuple(y.shape))
        if y.dtype != x.dtype:
            raise self._changed("dtype", x.dtype, y.dtype)
        if y.device != x.device:
            raise self._changed("device", x.device, y.device)
        return straight_through(x, y.detach())

    def _place(self) -> str:
        where = "" if self.module is None else f" in {printable(self.module) or 'the model'}"
        return f"the {self.role} function {self.name}{where}"

    def _changed(self, what: str, given: object, returned: object) -> ValueError:
        return ValueError(
            f"{self._place()} was given a tensor of {what} {given}, and returned one of {what} "
            f"{returned}. It must return the rounded values in the same {what}"
        )

    def _into(self, x: Tensor, out: Tensor | None, seed: int | None = None) -> Tensor:
        y = FunctionCast.__call__(self, x)
        return y if out is None else out.copy_(y)

    def _with(self, option: str, value: Any) -> Cast:
        # Calling the class would make torch 2.10's compiler pass the defaults of Cast's fields.
        cast = object.__new__(FunctionCast)
        FunctionCast.__init__(cast, self.function, self.role, self.module)
        object.__setattr__(cast, option, value)
        return cast

    def __eq__(self, other: object) -> bool:
        return self.function == (other.function if isinstance(other, FunctionCast) else other)

    def __hash__(self) -> int:
        return hash(self.function)

    def __repr__(self) -> str:
        return f"<function {self.name}>"


# Code that asks a cast for its options finds each at its default.
for _name, _value in (_DEFAULTS | {"fmt": None, "rounding": ""}).items():
    setattr(FunctionCast, _name, _value)


def straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    """`rounded`, with the derivative 1 wherever `x` is finite. Subtracting +0 changes no bit."""
    transformed = not torch.compiler.is_compiling() and transforms_active()
    if not (transformed or (x.requires_grad and torch.is_grad_enabled())):
        return rounded
    return rounded - torch.where(x.isfinite(), x.detach() - x, 0)


def as_cast_or_function(
    role: str, spec: CastSpec | Function | None, keeps_dtype: bool = True, module: str | None = None
) -> Cast | None:
    if isinstance(spec, FunctionCast):
        spec = spec.function
    if isinstance(spec, Cast | type) or not callable(spec):
        return as_cast(role, spec, keeps_dtype)  # type: ignore[arg-type]
    try:
        inspect.signature(getattr(spec, "forward", spec)).bind(None, -1)
    except ValueError:  # a builtin may have no signature
        pass
    except TypeError as error:
        raise TypeError(
            f"{role}: a function is called as function(tensor, axis), and "
            f"{FunctionCast(spec, role).name} cannot be: {error}"
        ) from None
    return FunctionCast(spec, role, module)
