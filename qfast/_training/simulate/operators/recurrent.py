"""Decomposes torch's recurrent operators into their products, two or three for each time step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..frames.site import Site, is_dense_float
from ..operands.contraction import linear_geometry

KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")

State = list[Tensor]  # the hidden state, and an LSTM's cell state


def _linear(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    geometry = linear_geometry(x.ndim, weight.ndim)
    return site.product("recurrent", geometry, functional.linear, x, weight, bias)


def _step(site: Site, x: Tensor, state: State, weights: Sequence[Any]) -> State:
    """`weights` are those of the input and the state, their biases, and any projection."""
    of_input = _linear(site, x, weights[0], weights[2])
    of_state = _linear(site, state[0], weights[1], weights[3])
    kind = site.function.removesuffix("_cell")
    if kind == "gru":
        (r, z, n), (state_r, state_z, state_n) = of_input.chunk(3, -1), of_state.chunk(3, -1)
        new = torch.tanh(n + state_n * torch.sigmoid(state_r + r))
        return [(state[0] - new) * torch.sigmoid(state_z + z) + new]
    total = of_state + of_input
    if kind != "lstm":
        return [torch.tanh(total) if kind == "rnn_tanh" else torch.relu(total)]
    i, f, g, o = total.chunk(4, -1)
    cell = torch.sigmoid(f) * state[1] + torch.sigmoid(i) * torch.tanh(g)
    hidden = torch.sigmoid(o) * torch.tanh(cell)
    return [_linear(site, hidden, weights[4], None) if len(weights) > 4 else hidden, cell]


def _is_covered(site: Site, x: Tensor) -> bool:
    return site.policy_for("recurrent", site.matrices()) is not None and is_dense_float(x)


def _as_state(hx: Any) -> State:
    return [hx] if isinstance(hx, Tensor) else list(hx)


def cell(
    site: Site,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    if not _is_covered(site, input):
        return None
    state = _step(site, input, _as_state(hx), [w_ih, w_hh, b_ih, b_hh])
    return state[0] if len(state) == 1 else tuple(state)


def layers(site: Site, *args: Any, **kwargs: Any) -> Any:
    second = args[1] if len(args) > 1 else kwargs.get("batch_sizes")
    is_packed = isinstance(second, Tensor) and second.dtype == torch.int64
    return (_packed if is_packed else _padded)(site, *args, **kwargs)


def _padded(site: Site, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not _is_covered(site, input):
        return None
    batch_first = kwargs.pop("batch_first") if "batch_first" in kwargs else args[-1]
    x = input.transpose(0, 1) if batch_first else input
    y, *state = _run(site, x.flatten(0, 1), [x.shape[1]] * len(x), *args[:7], **kwargs)
    y = y.unflatten(0, x.shape[:2])
    return y.transpose(0, 1) if batch_first else y, *state


def _packed(site: Site, data: Tensor, batch_sizes: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not _is_covered(site, data):
        return None
    return _run(site, data, batch_sizes.tolist(), *args, **kwargs)


def _run(
    site: Site,
    x: Tensor,
    batch_sizes: list[int],
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """`x` has the rows of each time step in turn."""
    directions = 2 if bidirectional else 1
    count, finals = len(params) // (num_layers * directions), []
    for layer in range(num_layers):
        steps, outputs = (
            (functional.dropout(x, dropout, train) if layer else x).split(batch_sizes),
            [],
        )
        for index in range(layer * directions, (layer + 1) * directions):
            weights: list[Any] = list(params[index * count : (index + 1) * count])
            weights = weights if has_biases else [*weights[:2], None, None, *weights[2:]]
            order = -1 if index % directions else 1
            hidden, state = _sweep(site, steps[::order], [h[index] for h in _as_state(hx)], weights)
            outputs.append(torch.cat(hidden[::order]))
            finals.append(state)
        x = torch.cat(outputs, -1)
    return x, *[torch.stack(part) for part in zip(*finals, strict=True)]


def _sweep(
    site: Site, steps: Sequence[Tensor], state: State, weights: Sequence[Any]
) -> tuple[list[Tensor], State]:
    """One layer in one direction. A packed step may have fewer rows than the state, and the other
    rows then keep their values."""
    hidden = []
    for x in steps:
        new = _step(site, x, [part[: len(x)] for part in state], weights)
        hidden.append(new[0])
        if len(x) < len(state[0]):
            new = [torch.cat([part, state[i][len(x) :]]) for i, part in enumerate(new)]
        state = new
    return hidden, state
