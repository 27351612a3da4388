"""A product whose three passes each round their own operands, from the unrounded tensors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qfast._ops.tracing import is_tracing
from qfast._torch import bare_apply, is_plain, unobserved
from qfast._training.casts.cast import Cast, is_stochastic
from qfast._training.casts.gradients import round_gradient
from qfast._training.casts.state.binding import in_pass

from ..operands.cache import WeightCache
from ..operands.contraction import Contraction, matmul_labels
from ..operands.geometry import A, B, C, Geometry, others
from ..operands.layout import Dims, has_axis, round_operand
from ..policies.policy import Policy
from .hadamard import rotate
from .precision import in_full_precision, is_reduced, result_dtype
from .rotation import round_rotated
from .summed import summed

# The policy of a product that is only observed, and so must keep its bits.
UNSIMULATED = Policy()


class Product(NamedTuple):
    geometry: Geometry
    native: Callable[..., Tensor]  # of a, b and any bias
    roles: tuple[str, str]  # of a and b: "input" or "weight"
    policy: Policy
    casts: tuple[Cast | None, Cast | None, Cast | None]  # of a, b and c's gradient
    cache: WeightCache | None = None
    is_stored: bool = False  # whether b comes from a KV cache, which has rounded it already

    def cast(self, operand: int) -> Cast | None:
        return self.casts[operand]

    def dims(self, operand: int, made: int) -> Dims:
        dims, rotation = self.geometry.dims(operand, made), self.rotation(made)
        return dims if rotation is None else dims._replace(rotation=rotation)

    def rotation(self, made: int) -> tuple[int, int] | None:
        """The size and the seed of the policy's `rotation`, in a pass that rounds something."""
        policy = self.policy
        if policy.rotation is None or (made == C and self.is_stored):
            return None
        first, second = others(made)
        exact = self.casts[first] is None and self.casts[second] is None
        return (
            None
            if exact and policy.accumulator is None
            else (policy.rotation, policy.hadamard_seed)
        )

    def _shares_gradient(self) -> bool:
        """Whether every pass would round the gradient to the same bits."""
        cast = self.cast(C)
        return cast is None or not (has_axis(cast) or is_stochastic(cast) or self.policy.rotation)

    def needs_no_passes(self, a: Tensor) -> bool:
        """Whether torch's own backward pass will do, once the gradient is rounded."""
        if self.policy is UNSIMULATED:
            return True
        untouched = self.cast(A) is None and self.cast(B) is None and not self.policy.hadamard
        plain = untouched and self.policy.accumulator is None and self._shares_gradient()
        return plain and not is_reduced(self.geometry.kernel, a)

    def _rotates_lowered(self, made: int) -> bool:
        """Whether the pass is rotated once it is written as matrices. An operand that sums over
        one dimension is rotated as it is, so that it keeps its kernel and its cached copy."""
        if self.policy.rotation is None:
            return bool(self.policy.hadamard) and made != C and self.roles[made] == "weight"
        several = len(self.geometry.dims(others(made)[0], made).summed) != 1
        return several and self.rotation(made) is not None

    def rounded(self, operand: int, made: int, x: Tensor) -> Tensor:
        cast = self.casts[operand]
        if self.policy.rotation is not None and self.rotation(made) is not None:
            dims, cache = self.dims(operand, made), self._cache(operand, made)
            if cache is not None and cast is not None:
                return cache.get(round_rotated, cast, x, dims)
            return round_rotated(cast, x, dims, operand == C)
        if cast is None:
            return x
        dims, cache = self.geometry.dims(operand, made), self._cache(operand, made)
        if cache is not None:
            return cache.get(round_operand, cast, x, dims)
        return round_operand(cast, x, dims, operand == C)

    def _cache(self, operand: int, made: int) -> WeightCache | None:
        """The backward pass has blocks along another axis, which would take a second copy."""
        return self.cache if made == C and self.roles[operand] == "weight" else None

    def forward(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        if self.policy is UNSIMULATED:
            return self.native(a, b, bias)
        if self.policy.rotation is not None and self._rotates_lowered(C):
            y = self._rotated_pass(C, [a, b, a], result_dtype(a))
        elif self.policy.accumulator is None:
            a, b = self.rounded(A, C, a), self.rounded(B, C, b)
            return in_full_precision(self.geometry.kernel, self.native, a, b, bias)
        else:
            y = self._pass(C, [a, b, a], result_dtype(a), None)
        return y if bias is None else self.geometry.add_bias(y, bias)

    def backward(
        self, a: Tensor, b: Tensor, bias: Tensor | None, gradient: Tensor, needed: tuple[bool, ...]
    ) -> list[Tensor | None]:
        is_direct = self.policy.accumulator is None and self.policy.rotation is None
        shares = is_direct and self._shares_gradient()
        shared = self._rounded_gradient(gradient) if shares else None
        results: list[Tensor | None] = [None, None, None]
        for made in (A, B):
            # Under autocast, the products run in the gradient's dtype.
            if needed[made] and self._rotates_lowered(made):
                own = self._with_own_state(made)
                results[made] = own._rotated_pass(made, [a, b, gradient], gradient.dtype)
            elif needed[made]:
                own = self if self.policy.rotation is None else self._with_own_state(made)
                results[made] = own._pass(made, [a, b, gradient], gradient.dtype, shared)
        if bias is not None and needed[2]:
            # A block format applies only to products, so the bias then sums the unrounded gradient.
            if shared is None:
                shared = gradient if has_axis(self.cast(C)) else self._rounded_gradient(gradient)
            results[2] = self.geometry.bias_gradient(shared, bias)
        return results

    def _with_own_state(self, made: int) -> "Product":
        """A rotated pass rounds other values than the rest, so it shares no scale with them."""
        name = f"for d{'ab'[made]}"
        return self._replace(casts=tuple([in_pass(cast, name) for cast in self.casts]))  # type: ignore[arg-type]

    def _rounded_gradient(self, gradient: Tensor) -> Tensor:
        """With no rotation."""
        return round_operand(self.casts[C], gradient, self.geometry.dims(C, A), True)

    def _pass(
        self, made: int, tensors: list[Tensor], dtype: torch.dtype, shared: Tensor | None
    ) -> Tensor:
        """`shared` is the gradient, if it has been rounded."""
        geometry = self.geometry
        if self.policy.accumulator is not None:
            casts = list(self.casts)
            caches = [self._cache(A, made), self._cache(B, made), None]
            how, rotation = self.policy.accumulator, self.rotation(made)
            return summed(how, geometry, made, tensors, casts, caches, dtype, rotation)
        rounded = list(tensors)
        for i in others(made):
            given = shared if i == C else None
            rounded[i] = self.rounded(i, made, tensors[i]) if given is None else given
        return in_full_precision(
            geometry.kernel,
            lambda *each: geometry.gradient(made, list(each)),
            *[x if x.dtype == dtype else x.to(dtype) for x in rounded],
        )

    def _rotated_pass(self, made: int, tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
        left, right, first, finish = self.geometry.lower(made, tensors)
        second, policy, matrices = sum(others(made)) - first, self.policy, list(tensors)
        if policy.rotation is None:
            which = (policy.hadamard or 1, policy.hadamard_seed)
            left, right = rotate(left, *which), rotate(right.mT, *which).mT
        else:
            _check_scale(self.casts[first])
            _check_scale(self.casts[second])
        matrices[first], matrices[second] = left, right
        labels = matmul_labels(left, right)
        by_tensor = [labels[0 if i == first else 1 if i == second else 2] for i in (A, B, C)]
        lowered = self._replace(geometry=Contraction(by_tensor))
        return finish(lowered._pass(made, matrices, dtype, None))


def _check_scale(cast: Cast | None) -> None:
    for given in () if cast is None else (cast.scale, cast.zero_point):
        if isinstance(given, (list, tuple)) or math.prod(getattr(given, "shape", ())) != 1:
            raise ValueError(
                "rotation reshapes the operands of a sum over several dimensions, so the scales "
                f"of {cast!r} no longer fit. Give it one scale, or use a Scaled format"
            )


class _Rounded(torch.autograd.Function):
    """In the form that torch.func needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        y = product.forward(a, b, bias)
        if torch.compiler.is_compiling():
            # Without a copy, torch 2.11 gives zero gradients if the last operator returned its
            # input, as `contiguous` may.
            return y.clone()
        # Autograd forbids writing to a view made in here, and an in-place ReLU may follow.
        return y.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.product = inputs[3]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        a, b, bias = ctx.saved_tensors
        return *ctx.product.backward(a, b, bias, gradients[0], ctx.needs_input_grad), None


class _RoundedEagerly(torch.autograd.Function):
    """The same with no `setup_context`, for which torch inspects `forward` on every call."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None, product: Product) -> Tensor:
        y = _Rounded.forward(a, b, bias, product)
        _Rounded.setup_context(ctx, (a, b, bias, product), y)
        return y

    backward = staticmethod(_Rounded.backward)


_apply_eagerly = bare_apply(_RoundedEagerly)


class _RoundedResult(torch.autograd.Function):
    """Rounds a result in place, and its gradient. Nothing else may refer to that result."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, output: Cast | None, grad_output: Cast | None) -> Tensor:
        ctx.cast, y = grad_output, y.detach()
        return y if output is None else output._into(y, y)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return round_gradient(ctx.cast, gradients[0]) if ctx.cast else gradients[0], None, None


def run_product(
    product: Product, a: Tensor, b: Tensor, bias: Tensor | None, output: Cast | None
) -> Tensor:
    """The result, rounded by `output`."""
    if output is None and not torch.is_grad_enabled():
        return product.forward(a, b, bias)
    eager = not torch.compiler.is_compiling() and is_plain(a) and is_plain(b) and unobserved()
    grad_output = None
    # A trace cannot hold a Python function. Its gradient is then straight-through.
    if not torch.is_grad_enabled() or is_tracing():
        y = product.forward(a, b, bias)
    elif product.needs_no_passes(a) and (eager or product.cast(C) is None):
        y, grad_output = product.forward(a, b, bias), product.cast(C)
    else:  # the compiler refuses one tensor in two places
        bare = eager and (bias is None or is_plain(bias))
        y = (_apply_eagerly if bare else _Rounded.apply)(
            a, b.view_as(b) if a is b else b, bias, product
        )
    if output is not None and not (eager and output.scale is None):
        if grad_output is not None:  # applied first, so a learned scale's gradient is unrounded
            y = _RoundedResult.apply(y, None, grad_output)
        return output(y)
    if output is None and grad_output is None:
        return y
    return _RoundedResult.apply(y, output, grad_output)
