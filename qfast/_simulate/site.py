"""One operator as it runs: whether its policy covers it, and who is listening."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._gradients import rounding_gradient
from .coverage import Sighting, note
from .geometry import A, B, C, Geometry
from .policy import PRODUCTS, Policy
from .product import Product, run_product

if TYPE_CHECKING:
    from .scope import Frame

_NOTHING = Policy()


class Site:
    def __init__(
        self, frame: "Frame", name: str, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> None:
        self.frame, self.scope, self.function = frame, frame.scope, name
        self.output = "output"  # a name for its result
        self.call, self._args, self._kwargs = call, args, kwargs

    def original(self) -> Any:
        """Makes the call as the model wrote it."""
        return self.call(*self._args, **self._kwargs)

    def policy_for(self, op: str) -> Policy | None:
        """None, with the reason noted, if the operator is left out."""
        scope = self.scope
        if scope.policy is not None and op in scope.policy.ops:
            return scope.policy
        if scope.policy is not None:
            self.leave_out(op, f"the policy's ops do not include {op!r}")
        elif not scope.matched:
            self.leave_out(op, "no pattern matches its module")
        else:
            self.leave_out(op, "its pattern gives None", deliberate=True)
        return None

    def leave_out(self, op: str, reason: str, deliberate: bool = False) -> None:
        scope = self.scope
        if scope.strict and op in PRODUCTS and not deliberate:
            raise ValueError(
                f"strict=True, but {self.function} in {scope.label} is not covered: {reason}. "
                "To leave it out on purpose, give its module the policy None"
            )
        note(scope, Sighting(op, self.function, reason))

    def unsupported(self, reason: str) -> Any:
        excused = self.scope.matched and self.scope.policy is None
        self.leave_out("matmul", reason, deliberate=excused)
        return self.original()

    def product(
        self,
        op: str,
        geometry: Geometry,
        native: Callable[..., Tensor],
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        roles: tuple[str, str] = ("input", "weight"),
        names: tuple[str, str] | None = None,
    ) -> Tensor | None:
        """None if the call should run as the model wrote it. `names` are the operands' own."""
        if not (is_dense_float(a) and is_dense_float(b)):
            self.leave_out(op, "its operands are not dense and real", self.scope.policy is None)
            policy, listener = None, None
        else:
            policy, listener = self.policy_for(op), self.scope.listener
        if policy is None and listener is None:
            return None
        product = Product(geometry, native, roles, policy or _NOTHING)
        if policy is not None:
            axes = tuple(
                geometry.dims(i, made).unsplit()
                for made in (C, A, B)
                for i in range(3)
                if i != made
            )
            note(
                self.scope,
                Sighting(op, self.function, "", roles, names or roles, axes, bias is not None),
            )

        # The second first, so that their gradients are delivered in the usual order.
        operands = [a, b]
        for i in (B, A):
            x = rounding_gradient(operands[i], getattr(product.policy, f"grad_{roles[i]}"), False)
            if listener is not None:
                name = (names or roles)[i]
                x = listener.operand(self, op, product, i, name, x)
            operands[i] = x
        if bias is not None and listener is not None:
            listener.bias(self, op, product.policy.bias, bias)
        if bias is not None and product.policy.bias is not None:
            bias = product.policy.bias(bias)
        output = product.policy.output
        if listener is None:
            return run_product(product, operands[A], operands[B], bias, output)
        y = run_product(product, operands[A], operands[B], bias, None)
        y = listener.result(self, op, product.policy, y, geometry.dims(C, A))
        return y if output is None else output(y)

    def result(self, op: str, compute: Callable[[], Any]) -> Any:
        """An operator that is not a product. Of several results, the first is the one to round."""
        policy, results = self.policy_for(op), compute()
        y = results[0] if isinstance(results, tuple) else results
        if policy is None or not is_dense_float(y):
            return results
        note(self.scope, Sighting(op, self.function, ""))
        y = rounding_gradient(y, policy.grad_output, copies=policy.output is None)
        if self.scope.listener is not None:
            y = self.scope.listener.result(self, op, policy, y, None)
        y = y if policy.output is None else policy.output(y)
        return (y, *results[1:]) if isinstance(results, tuple) else y


def is_dense_float(x: object) -> bool:
    dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
    return dense and x.is_floating_point() and x.itemsize > 1  # type: ignore[attr-defined]
