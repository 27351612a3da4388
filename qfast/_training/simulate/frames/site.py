"""One operator as it runs: whether its policy covers it, and who is listening."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qfast._plan.dtypes import dtype_name
from qfast._torch import in_autograd_function, with_side_effects
from qfast._training.casts.gradients import rounding_gradient
from qfast._training.casts.state.binding import learning

from ..operands import jagged
from ..operands.contraction import linear_geometry
from ..operands.geometry import A, B, C, Geometry
from ..policies.coverage import CoverageRecord
from ..policies.policy import ATTENTION, PRODUCTS, Policy
from ..policies.record import OPERATOR, UNROUNDED
from ..products.precision import result_dtype
from ..products.product import UNSIMULATED, Product, run_product
from .frame import Frame
from .origins import SELECTED, TERMS, WEIGHT, mark, tensors_in
from .scales import Scales, product_name

Roles = tuple[str, str]

_INPUTS = ("input", "input")
_OWN_BACKWARD = "its backward pass is that of a custom autograd.Function"


class Site:
    """One intercepted call of a torch function. A handler runs it through `product` or `result`."""

    _products: dict[str, str] | None = None  # the numbered names of those that have scales

    def __init__(
        self, frame: Frame, name: str, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> None:
        self.frame, self.function = frame, name
        self.call, self.args, self.kwargs = call, args, kwargs
        self.listener = frame.listener
        self.output = "output"  # what a listener calls its result
        self.accounted = False  # whether it has been recorded, as covered or as left out
        self.has_run = False  # as the model wrote it

    def original(self) -> Any:
        """Makes the call as the model wrote it."""
        self.has_run = True
        return self.call(*self.args, **self.kwargs)

    def no_product(self) -> Any:
        """Runs a function that can multiply matrices, and that this time does not."""
        self.accounted = True
        return self.original()

    def roles(self, a: Tensor, b: Tensor) -> Roles:
        first, second = self.frame.origin(a).kind, self.frame.origin(b).kind
        least = max(first, second, SELECTED)
        return "weight" if first >= least else "input", "weight" if second >= least else "input"

    def layer_roles(self, input: Tensor, weight: Tensor) -> Roles:
        """For a function with `input` and `weight` arguments. Those names decide the roles, unless
        a weight was given as the input and an activation as the weight."""
        swapped = (
            self.frame.origin(input).kind == WEIGHT and self.frame.origin(weight).kind <= TERMS
        )
        return ("weight", "input") if swapped else ("input", "weight")

    def parts(self, x: Tensor, function: Callable[..., Any], *args: Any) -> Sequence[Tensor]:
        """Splits an operand with `function`. The mode is off inside a handler, so this gives the
        parts their origin."""
        parts, origin = function(x, *args), self.frame.origin(x)
        if origin.kind >= SELECTED:
            for part in parts:
                mark(part, origin, self.frame.held())
            if self.listener is not None:
                self.listener.derived(list(parts), function, (x, *args), {})
        return parts

    def op_for(self, roles: Roles) -> str:
        if "weight" in roles:
            return "linear"
        return "matmul" if self.frame.projection is None else "attention"

    def matrices(self) -> list[Tensor]:
        """The call's operands that are made from parameters and have two dimensions or more."""
        operands = tensors_in([*self.args, *self.kwargs.values()])
        return [x for x in operands if x.ndim > 1 and self.frame.origin(x).sources]

    def covers(self, op: str) -> bool:
        policy = self.frame.policy
        return policy is not None and policy._for(op) is not None and not self._makes_a_weight()

    def _makes_a_weight(self) -> bool:
        """Whether this computes a weight in a hook or a parametrization, as spectral norm does.

        Such an operator is not rounded. The weight is, once, by the product that uses it.
        """
        frame = self.frame
        if not frame.in_hooks:
            return frame.in_parametrization
        kinds = [frame.origin(x).kind for x in tensors_in([*self.args, *self.kwargs.values()])]
        return min([*kinds, WEIGHT]) > TERMS

    def policy_for(self, op: str, weights: Sequence[Tensor] = ()) -> Policy | None:
        """The policy that covers this operator. If none does, it records why and returns None."""
        policy, assignment = self.frame.policy, self.frame.assignment
        if policy is not None and self.covers(op):
            return policy._for(op)
        if assignment is None:
            self.accounted = True
        elif policy is None or self._makes_a_weight():
            self.leave_out(op, "", weights)
        elif op in policy.skip:
            self.leave_out(op, "its policy skips it", weights)
        else:
            reason = f"the policy's ops do not include {op!r}"
            reason += ", without which qfast cannot see inside it" if op == "recurrent" else ""
            advice = "" if op not in PRODUCTS else policy._how_to_cover(op)
            self.leave_out(op, reason, weights, advice and advice + _skipping(policy, op))
        return None

    def pass_over(self) -> None:
        """Has later calls of this function in this module run unhandled. It must have been recorded
        as left out, for a reason that does not depend on its arguments."""
        assignment = self.frame.assignment
        if not (assignment is None or torch.compiler.is_compiling() or self._makes_a_weight()):
            assignment.passed_over.add(self.function)

    def unsupported(self, reason: str, op: str | None = None) -> Any:
        """Runs a product that qfast cannot round."""
        self.cannot_round(reason, op)
        return self.original()

    def cannot_round(self, reason: str, op: str | None = None) -> None:
        weights, policy = self.matrices(), self.frame.policy
        op = op or ("linear" if weights else "matmul")
        advice = ""
        if policy is not None and op not in policy.skip and self.function not in policy.skip:
            advice = "To leave it out on purpose, give its module the policy None"
            if self.function not in PRODUCTS:  # or skipping it would skip all of that kind
                advice = _skipping(policy, self.function)
        self.leave_out(op, reason, weights, advice)

    def leave_out(self, op: str, reason: str, weights: Sequence[Tensor], advice: str = "") -> None:
        """Records that the operator is left out. With `advice` that was not on purpose, so a strict
        simulation raises if it is a product."""
        assignment, self.accounted = self.frame.assignment, True
        if assignment is None:
            return
        if self._makes_a_weight():
            reason, advice, weights = "it makes a weight, in a hook or a parametrization", "", ()
        elif assignment.rule is None:
            reason = reason or "no pattern matches its module"
            advice = "Give its module a policy, or None to leave it out on purpose"
        if advice and op in PRODUCTS and assignment.rules.strict:
            with_side_effects(setattr, assignment.rules, "judged", True)
            raise ValueError(
                f"strict=True, but {self.function} in {self.frame.label()} is not covered: "
                f"{reason}. {advice}"
            )
        assignment.record.add(OPERATOR, op, self.function, reason or "its pattern gives None")
        self._note_unrounded(op, weights)

    def _note_unrounded(self, op: str, weights: Sequence[Tensor]) -> None:
        for parameter in [p for x in weights for p in self.frame.origin(x).sources]:
            owner = self.frame.owner(parameter)
            if owner is None:
                continue
            for policy in (self.frame.policy, owner[0].policy):
                asks = policy is not None and policy.weight is not None
                if asks and op not in policy.skip and self.function not in policy.skip:  # type: ignore[union-attr]
                    owner[0].record.add(UNROUNDED, owner[1])

    def _note_covered(self, operator: CoverageRecord, rounds: bool) -> None:
        assignment, self.accounted = self.frame.assignment, True
        assert assignment is not None
        assignment.record.add(OPERATOR, *operator)
        if rounds:
            with_side_effects(setattr, assignment.rule, "rounded", True)

    def _has_own_backward(self) -> bool:
        """Whether this is the forward pass of a custom Function, whose gradients are its own."""
        turned_off = self.frame.had_gradients and not torch.is_grad_enabled()
        return turned_off and in_autograd_function()

    def product(
        self,
        op: str,
        geometry: Geometry,
        native: Callable[..., Tensor],
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        roles: Roles = ("input", "weight"),
        names: Roles | None = None,
        is_stored: bool = False,
    ) -> Tensor | None:
        """Runs one product of `a` and `b`, or returns None if the call should run unchanged.

        `names` label the operands in reports, such as "Q" and "K". By default their roles do.
        `is_stored` says that `b` has been through `stored`, and is not rounded again.
        """
        operands, listener = [a, b], self.listener
        if not (is_dense_float(a) and is_dense_float(b)):
            self.cannot_round("its operands are not dense and real", op)
            return None
        weights = [operands[i] for i in (A, B) if roles[i] == "weight"]
        policy = self.policy_for(op, weights)
        if policy is None and listener is None:
            return None
        names, chosen = names or roles, policy or UNSIMULATED
        casts = (
            chosen._operand(names[A], roles[A]),
            None if is_stored else chosen._operand(names[B], roles[B]),
            chosen.grad_output,
        )
        product = Product(geometry, native, roles, chosen, casts, self.frame.cache(), is_stored)
        if policy is not None:
            self._check_given_blocks(product, operands, names)
            self._note_product(op, product, a, bias, names)
            if policy.weight is None:
                self._note_unrounded(op, weights)

        if policy is not None and self._has_state():
            kind = "@".join(names) if names[A] in ATTENTION else op
            return self._with_scales(
                self._scales(kind, weights), op, product, names, operands, bias
            )

        # Autograd runs later nodes first, so this order handles a's gradient before b's.
        for i in (A,) if is_stored else (B, A):
            operands[i] = self._entering(op, product, i, names[i], operands[i])
        if bias is not None and listener is not None:
            listener.bias(self.frame, op, product.policy.bias, bias)
        if bias is not None and product.policy.bias is not None:
            bias = product.policy.bias(bias)
        output = product.policy.output
        if listener is None:
            return run_product(product, operands[A], operands[B], bias, output)
        y = run_product(product, operands[A], operands[B], bias, None)
        y = listener.result(self.frame, op, product.policy, self.output, y, product.dims(C, A))
        return y if output is None else output(y)

    def _check_given_blocks(self, product: Product, operands: list[Tensor], names: Roles) -> None:
        """Scales for `w` also broadcast to a square `w.T`, so a default axis must be summed."""
        for i in (A, B):
            cast, x = product.casts[i], operands[i]
            if cast is None or cast.block is None or cast.axis != -1:
                continue
            summed = product.geometry.dims(i, C).unsplit()
            if summed and x.ndim - 1 not in summed:
                raise ValueError(
                    f"the {names[i]} cast in {self.frame.label()} has scales for blocks along the "
                    f"last axis of a tensor that {self.function} gets as {tuple(x.shape)} and sums "
                    f"along axis {summed[0]}. Lay the scales out for that shape, and give "
                    f"axis={summed[0]}, or axis={x.ndim - 1} for blocks across the sum"
                )

    def stored(self, policy: Policy, name: str, x: Tensor) -> Tensor:
        """Keys or values as a KV cache holds them, for every pass. `name` is "K" or "V", and the
        last dimension of `x` is a head's. It is rounded as a linear layer's input would be."""
        casts = (policy._operand(name, "input"), None, None)
        product = Product(linear_geometry(x.ndim, 2), torch.matmul, _INPUTS, policy, casts)
        if not self._has_state():
            return product.rounded(A, C, self._entering("attention", product, A, name, x))
        product, x = self._binding(self._scales(name, ()), "attention", product, A, name, x)
        return product.rounded(A, C, x)

    def _has_state(self) -> bool:
        assignment = self.frame.assignment
        table = None if assignment is None else assignment.scales
        return table is not None and len(table.casts) > 0

    def _scales(self, kind: str, weights: Sequence[Tensor]) -> Scales:
        """A product that one call repeats, as for each step of a recurrent layer, counts once."""
        frame, name = self.frame, product_name(self.frame, kind, weights)
        self._products = {} if self._products is None else self._products
        if name not in self._products:
            self._products[name] = frame.numbered(name)
        own: Any = frame.assignment
        return Scales(own.scales, self._products[name], frame.module.training, own.policy)

    def _with_scales(
        self,
        scales: Scales,
        op: str,
        product: Product,
        names: Roles,
        operands: list[Tensor],
        bias: Tensor | None,
    ) -> Tensor:
        """The rest of `product`, with each cast bound to its operand's state."""
        policy, listener = product.policy, self.listener
        casts = (
            product.casts[A],
            product.casts[B],
            scales.bound(policy.grad_output, "grad_output"),
        )
        product = product._replace(policy=scales.running(policy), casts=casts)
        for i in (A,) if product.is_stored else (B, A):
            product, operands[i] = self._binding(scales, op, product, i, names[i], operands[i])
        if bias is not None and listener is not None:
            listener.bias(self.frame, op, scales.bound(policy.bias, "bias"), bias)
        if bias is not None and policy.bias is not None:
            bias = scales.rounded(policy.bias, "bias", bias)
        y = run_product(product, operands[A], operands[B], bias, None)
        if listener is not None:
            shown = scales.shown(policy)
            y = listener.result(self.frame, op, shown, self.output, y, product.dims(C, A))
        return y if policy.output is None else scales.rounded(policy.output, "output", y)

    def _binding(
        self, scales: Scales, op: str, product: Product, index: int, name: str, x: Tensor
    ) -> tuple[Product, Tensor]:
        """`_entering`, and the product with that operand's cast bound."""
        policy, role, casts = product.policy, product.roles[index], list(product.casts)
        suffix = f" {'ab'[index] if name == role else name}" * (role == product.roles[1 - index])
        backward = f"grad_{role}"
        x = rounding_gradient(x, scales.bound(getattr(policy, backward), backward, suffix), False)
        has_its_own = name in ATTENTION and getattr(policy, ATTENTION[name]) is not None
        where = (ATTENTION[name], "") if has_its_own else (role, suffix)
        casts[index] = cast = scales.bound(casts[index], *where)
        # The cache takes a cast's results to stay the same while the cast does.
        is_settled = role != "weight" or cast is None or cast._state is None
        cache = product.cache if is_settled else None
        if self.listener is not None:
            shown = product._replace(policy=scales.shown(policy, suffix), casts=tuple(casts))  # type: ignore[arg-type]
            x = self.listener.operand(self.frame, op, shown, index, name, x)
        if cast is not None:
            casts[index], x = learning(cast, x)
        return product._replace(casts=tuple(casts), cache=cache), x  # type: ignore[arg-type]

    def _entering(self, op: str, product: Product, index: int, name: str, x: Tensor) -> Tensor:
        """An operand, with its gradient rounded and any listener told."""
        x = rounding_gradient(x, getattr(product.policy, f"grad_{product.roles[index]}"), False)
        if self.listener is None:
            return x
        return self.listener.operand(self.frame, op, product, index, name, x)

    def _note_product(
        self, op: str, product: Product, a: Tensor, bias: Tensor | None, names: Roles
    ) -> None:
        policy, roles, forward_only = product.policy, product.roles, self._has_own_backward()
        if forward_only:
            advice = "Write it without that Function, or give its module the policy None"
            self.leave_out(op, _OWN_BACKWARD, (), advice)
        axes = product.geometry.summed_axes()[: 2 if forward_only else None]
        rounds = policy._rounds_product(roles, names, bias is not None)
        facts = (roles, names, axes, bias is not None, dtype_name(result_dtype(a)))
        self._note_covered(CoverageRecord(op, self.function, "", *facts), rounds)

    def result(self, op: str, compute: Callable[[], Any]) -> Any:
        """An operator that is not a product. Of several results, the first is the one to round."""
        policy, results = self.policy_for(op), compute()
        if policy is None:
            self.pass_over()
            return results
        first = results[0] if isinstance(results, tuple) else results
        if not (isinstance(first, Tensor) and first.is_floating_point()):
            return results
        y = self._rounded(op, policy, first)
        return (y, *results[1:]) if isinstance(results, tuple) else y

    def rounded(self, op: str, result: Tensor) -> Tensor:
        """One result of an operator that has run, and is not a product."""
        policy = self.policy_for(op)
        return result if policy is None else self._rounded(op, policy, result)

    def _rounded(self, op: str, policy: Policy, result: Tensor) -> Tensor:
        y = result.values() if jagged.is_jagged(result) else result
        if not is_dense_float(y):
            self.leave_out(op, "its result is not dense and real", ())
            return result
        forward_only = policy.grad_output is not None and self._has_own_backward()
        if forward_only:
            self.leave_out(op, _OWN_BACKWARD, ())
        rounds = policy.output is not None or (policy.grad_output is not None and not forward_only)
        self._note_covered(CoverageRecord(op, self.function, "", forward_only=forward_only), rounds)
        scales, backward = self._scales(op, ()) if self._has_state() else None, policy.grad_output
        backward = backward if scales is None else scales.bound(backward, "grad_output")
        y = rounding_gradient(y, backward, copies=policy.output is None)
        if self.listener is not None:
            shown = policy if scales is None else scales.shown(policy)
            y = self.listener.result(self.frame, op, shown, self.output, y, None)
        if policy.output is not None:
            y = policy.output(y) if scales is None else scales.rounded(policy.output, "output", y)
        return jagged.from_values(y, result) if result.is_nested else y


def _skipping(policy: Policy, name: str) -> str:
    return f"To leave it out on purpose, give the policy skip={(*policy.skip, name)}"


def is_dense_float(x: object) -> bool:
    dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested
    return dense and x.is_floating_point() and x.itemsize > 1  # type: ignore[attr-defined]
