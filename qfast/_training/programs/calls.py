"""One call of an aten operator inside a block. It runs below autograd, with the mode off."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qfast._torch import is_zeros, sharing_memory

from ..simulate.frames.origins import tensors_in
from ..simulate.frames.site import is_dense_float
from ..simulate.policies.arithmetic import only_moves
from .operations import OPERATIONS, Result
from .operators import COMPARISONS, JOINS, OVERWRITES, Operator
from .record import AT_END, ONCE, Record
from .unit import WIDE, Unit


class Call:
    def __init__(
        self, unit: Unit, record: Record, op: Operator, func: Any, args: Any, kwargs: dict[str, Any]
    ) -> None:
        self.unit, self.record, self.op = unit, record, op
        self.func, self.args, self.kwargs = func, args, kwargs
        self.named = dict(zip(op.arguments, args, strict=False)) | kwargs
        self.inputs = tensors_in([x for name, x in self.named.items() if name not in op.outs])
        self.written = tensors_in([self.named.get(name) for name in op.written])
        self.problem = ""  # why some result is not what rounding gave

    def original(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def only_moves(self) -> bool:
        return self.op.is_view or only_moves(self.op.stem, self.args, self.kwargs)

    def leave_out(self, reason: str) -> Any:
        results = self.original()
        if not self.only_moves() and any(map(_is_inexact, self.written or tensors_in([results]))):
            self.record.add(self.op.name, reason)
        return results

    def run(self) -> Any:
        stem = self.op.stem
        if stem == "lift_fresh":
            # Memory that cannot be resized is shared with something else, such as a NumPy array.
            x = self.args[0]
            is_own = is_dense_float(x) and x.untyped_storage().resizable()
            return self._at_end() if is_own else self.original()
        if stem in ("to_copy", "copy"):
            return self._converted()
        if stem in COMPARISONS or (stem in OVERWRITES and "reduce" not in self.kwargs):
            if self.args[0].is_floating_point():
                self._round_numbers()
            results = self.original()
            return self._note(AT_END, results) if self.problem else results
        if self.only_moves() and not (stem in JOINS and _mixes_integers(self.inputs)):
            return self.original()
        if stem in OPERATIONS:
            return self.computed(OPERATIONS[stem])
        return self._at_end()

    def whole(self) -> Any:
        """Rounds only the result of a function that torch builds from others, above autograd."""
        y = self.original()
        if not _can_round(y):
            return self._at_end(y)
        rounded = self._rounded(y)
        return self._note(AT_END, rounded if self.kwargs.get("out") is None else y.copy_(rounded))

    def computed(self, operation: Callable[..., Result]) -> Any:
        """torch still makes the call, for its errors and its result's dtype and layout."""
        numbers = [x for x in self.named.values() if isinstance(x, complex)]
        if numbers or not all(map(_is_operand, self.inputs)):
            return self._at_end()
        if not self.written:
            y = self.original()
            if not _can_round(y):
                return self._at_end(y)
            if (values := self._compute(operation, y.dtype)) is None:
                return self._at_end()  # again, with its numbers rounded
            return self._note(values[0], y.copy_(values[1]))
        if not _can_round(target := self.written[0]):
            return self._at_end()
        try:  # before torch overwrites an operand
            values = self._compute(operation, target.dtype)
        except (ValueError, IndexError, RuntimeError):
            self._replace({name: self.named[name].clone() for name in self.op.written})
            self.original()  # torch has the better error for a bad call
            raise
        if values is None:
            return self._at_end()
        return self._note(values[0], self.original().copy_(values[1]))

    def _compute(self, operation: Callable[..., Result], dtype: torch.dtype) -> Result:
        if any(map(_is_huge, self.inputs)):
            return None
        args = [x.detach() if isinstance(x, Tensor) else x for x in self.args]
        kwargs = {name: x for name, x in self.kwargs.items() if name not in self.op.outs}
        result = operation(self.unit, dtype if self.unit.fits_in(dtype) else WIDE, *args, **kwargs)
        return None if result is None else (result[0], self._stored(result[1], dtype))

    def _at_end(self, results: Any = None) -> Any:
        """Rounds what torch computes, or has computed."""
        has_numbers = results is None and self._takes_floats() and self._round_numbers()
        results = self.original() if results is None else results
        made = self._made(results)
        if not made:
            return results
        for y in made:
            if not is_dense_float(y):
                self.problem = "its result is not a dense and real tensor of 16 bits or more"
                continue
            y.copy_(self._rounded(y.detach()))
        dtype = made[0].dtype
        is_exact = self.op.is_exact and all(x.dtype == dtype for x in self.inputs)
        is_exact = is_exact and not self.problem and (not has_numbers or self.unit.fits_in(dtype))
        return self._note(ONCE if is_exact else AT_END, results)

    def _rounded(self, y: Tensor) -> Tensor:
        dtype = y.dtype if self.unit.fits_in(y.dtype) else WIDE
        return self._stored(self.unit.round(y, dtype), y.dtype)

    def _made(self, results: Any) -> list[Tensor]:
        """The tensors that have new floating-point values."""
        returned = tensors_in([results])[: 1 if self.op.has_workspace else None]
        if self.op.stem != "lift_fresh" and not self.written:  # a view that no schema declares
            returned = [y for y in returned if not sharing_memory(y, self.inputs)]
        written = self.written
        if self.named.get("training") and "running_mean" in self.named:
            # A batch norm's schema does not always say that it writes to these.
            written = written + tensors_in([self.named["running_mean"], self.named["running_var"]])
        made = {id(y): y for y in returned + written}
        return [y for y in made.values() if _is_inexact(y) and not (y.is_meta or is_zeros(y))]

    def _converted(self) -> Any:
        """A copy is left as it is, but integers that become floating point are rounded."""
        source, y = self.args[self.op.stem == "copy"], self.original()
        if not isinstance(source, Tensor) or not _is_inexact(source):
            return self._at_end(y)
        narrows = (
            y.is_floating_point() and source.dtype != y.dtype and source.itemsize >= y.itemsize
        )
        if narrows and not (is_dense_float(y) and self.unit.fits_in(y.dtype)):
            self.record.add(self.op.name, f"it converts to {self.unit.too_narrow(y.dtype)}")
        return y

    def _takes_floats(self) -> bool:
        """Whether the result will be floating point, as far as that matters for its numbers."""
        dtype = self.kwargs.get("dtype")
        if dtype is not None or self.op.stem in ("full_like", "new_full", "fill"):
            return (dtype or self.args[0].dtype).is_floating_point
        if self.op.stem == "scalar_tensor" or any(x.is_floating_point() for x in self.inputs):
            return True
        return any(isinstance(self.named.get(name), float) for name in self.op.operands)

    def _round_numbers(self) -> bool:
        is_bound = self.op.stem in COMPARISONS or self.op.stem.startswith("clamp")
        numbers = {
            name: self.unit.number(x)
            for name in self.op.operands
            if isinstance(x := self.named.get(name), int | float)
            and not (is_bound and math.isinf(x))  # which stands for no bound
            # A whole exponent counts multiplications, and a factor of 1 stands for none.
            and not (name == "exponent" and float(x).is_integer())
            and not (name in ("alpha", "beta") and x == 1)
        }
        self._replace(numbers)
        floats = [x.dtype for x in self.inputs if x.is_floating_point()]
        dtype = self.kwargs.get("dtype") or [*floats, torch.get_default_dtype()][0]
        for x in numbers.values():
            self.problem = self.problem or self.unit.check_number(self.op.name, x, dtype)
        return bool(numbers)

    def _replace(self, changes: dict[str, Any]) -> None:
        self.args = [changes.get(n, x) for n, x in zip(self.op.arguments, self.args, strict=False)]
        self.kwargs = {name: changes.get(name, x) for name, x in self.kwargs.items()}

    def _stored(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        if y.dtype == dtype:
            return y
        stored = self.unit.stored(y, dtype)
        if ((stored.to(WIDE) != y) & ~y.isnan()).any():
            self.problem = self.unit.warn_of_loss(self.op.name, "result", dtype)
        return stored

    def _note(self, how: str, results: Any) -> Any:
        self.record.add(self.op.name, self.problem or how)
        return results


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _mixes_integers(tensors: list[Tensor]) -> bool:
    return {_is_inexact(x) for x in tensors if x.dtype != torch.bool} == {False, True}


def _can_round(y: Tensor) -> bool:
    return is_dense_float(y) and not y.is_meta


def _is_operand(x: Tensor) -> bool:
    """Whether it is real, and qfast can read its elements."""
    if _is_inexact(x):
        return _can_round(x)
    return x.layout == torch.strided and not (x.is_nested or x.is_meta or x.is_quantized)


def _is_huge(x: Tensor) -> bool:
    """Whether it has an integer that float64 may not hold."""
    is_wide = not x.is_floating_point() and x.itemsize == 8
    return is_wide and bool((x.to(WIDE).abs() >= 2.0**53).any())
