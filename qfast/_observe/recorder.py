"""The listener that feeds the tallies. It changes no value and draws from no generator."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._cast import Cast
from .._gradients import on_gradient
from .._sharded import local_part
from .._simulate.geometry import C
from .._simulate.listener import Listener
from .._simulate.operands import Dims
from .._simulate.policy import Policy
from .._simulate.product import Product
from .._simulate.scope import Scope, scope_of
from .._simulate.site import Site, is_dense_float
from ..nn import Quantizer
from .tally import Effect, Tally

# With no gradient these may take a fused path, whose bits differ from those of their parts.
_FUSING = (
    torch.nn.MultiheadAttention,
    torch.nn.TransformerEncoderLayer,
    torch.nn.TransformerEncoder,
)


class Key(NamedTuple):
    module: str
    op: str
    role: str


class Recorder(Listener):
    def __init__(self, candidates: list[Cast], names: dict[torch.nn.Module, str]) -> None:
        self.candidates, self.names = candidates, names
        self.tallies: dict[Key, Tally] = {}
        self.active = True
        self._unfusing = self._fusing = False

    def run_module(self, scope: Scope, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._fusing:
            return scope.forward(*args, **kwargs)
        if self._may_fuse(scope):
            return self._run_both_ways(scope, args, kwargs)
        module = scope.module
        if not (isinstance(module, Quantizer) and args and is_dense_float(args[0])):
            return super().run_module(scope, args, kwargs)
        self._record(scope, "quantizer", "output", module.forward_cast, None, args[0])
        y = super().run_module(scope, args, kwargs)
        return self._watch(scope, "quantizer", "grad_output", module.backward_cast, None, y, True)

    def operand(
        self, site: Site, op: str, product: Product, index: int, name: str, x: Tensor
    ) -> Tensor:
        self._record(site.scope, op, name, product.cast(index), product.geometry.dims(index, C), x)
        cast = getattr(product.policy, f"grad_{product.roles[index]}")
        return self._watch(site.scope, op, f"grad_{name}", cast, None, x, False)

    def bias(self, site: Site, op: str, cast: Cast | None, bias: Tensor) -> None:
        self._record(site.scope, op, "bias", cast, None, bias)

    def result(self, site: Site, op: str, policy: Policy, y: Tensor, dims: Dims | None) -> Tensor:
        self._record(site.scope, op, site.output, policy.output, None, y)
        return self._watch(site.scope, op, f"grad_{site.output}", policy.grad_output, dims, y, True)

    def fused_attention(self, site: Site, call: Callable[..., Tensor], qkv: list[Tensor]) -> Tensor:
        for index, name in reversed(list(enumerate("QKV"))):
            x, last = qkv[index], qkv[index].ndim - 1
            summed, kept = (last - 1, last) if name == "V" else (last, last - 1)
            self._record(site.scope, "attention", name, None, Dims((summed,), (kept,)), x)
            qkv[index] = self._watch(site.scope, "attention", f"grad_{name}", None, None, x, False)
        return self.result(site, "attention", Policy(), call(*qkv), None)

    def _may_fuse(self, scope: Scope) -> bool:
        module = scope.module
        if self._unfusing or not isinstance(module, _FUSING) or module.training or scope.simulated:
            return False
        if any(getattr(scope_of(inner), "simulated", False) for inner in module.modules()):
            return False
        return not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))

    def _run_both_ways(self, scope: Scope, args: Any, kwargs: dict[str, Any]) -> Any:
        """Once in parts, for the tallies, and once unseen, for the result."""
        try:
            self._unfusing = True
            super().run_module(scope, args, kwargs)
            self._fusing = True
            with torch._C.DisableTorchFunction():
                return scope.forward(*args, **kwargs)
        finally:
            self._unfusing = self._fusing = False

    def _watch(
        self,
        scope: Scope,
        op: str,
        role: str,
        cast: Cast | None,
        dims: Dims | None,
        x: Tensor,
        copies: bool,
    ) -> Tensor:
        return on_gradient(
            x, partial(self._add, Key(self.names[scope.module], op, role), cast, dims), copies
        )

    def _record(
        self, scope: Scope, op: str, role: str, cast: Cast | None, dims: Dims | None, x: Tensor
    ) -> None:
        # A forward pass that runs inside a backward pass is a checkpoint's recomputation.
        if torch._C._current_graph_task_id() == -1:
            self._add(Key(self.names[scope.module], op, role), cast, dims, x)

    def _add(self, key: Key, cast: Cast | None, dims: Dims | None, x: Tensor) -> Tensor:
        if not self.active or x.layout != torch.strided:
            return x
        if key not in self.tallies:
            effects = [Effect(candidate, False) for candidate in self.candidates]
            self.tallies[key] = Tally([Effect(cast, True), *effects] if cast else effects)
        with torch.no_grad():
            self.tallies[key].add(local_part(x.detach()), dims)
        return x
