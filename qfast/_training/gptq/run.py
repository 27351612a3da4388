"""`gptq`: checks its arguments, solves each stage, and only then writes the weights."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import torch
from torch import Tensor
from torch.nn import Module

from qfast._ops.codes.packed import Packed
from qfast._torch import force_eager

from ..simulate.modules.membership import listen
from ..simulate.packing import Piece, join, rounded_uses
from ..simulate.policies.policy import Policies, Policy
from ..simulate.policies.rules import match, warn_of_overridden
from ..simulate.simulation import start
from ..simulate.uses import (
    Arguments,
    arguments_of,
    find_weights,
    held,
    note_written,
    refuse_weights_with_state,
)
from ..text_table import printable
from .columns import columns_for
from .matrices import Matrices
from .solver import solve
from .stages import NoChain, Stage, Stages

_BACKUP_IN_MEMORY = 16 << 20


def gptq(model: Module, policies: Policies, batches: Iterable[Any]) -> dict[str, Packed]:
    """Round the weights in place with GPTQ, and return each one's `Packed` by its name.

    Columns are rounded in order, and each one's error is spread over the later ones so as to keep
    the layer's outputs on `batches`. A batch is a tensor, a tuple of arguments or a dict of keyword
    arguments. The model runs on them in evaluation mode, unrounded. Only the policies' `weight`
    casts and `ops` count.

    Save the results as they are. Rounding the new weights again would find other scales.

    It refuses what `round_weights` does, a function as a cast, and weights or inputs that are not
    finite. After any error or interrupt, the weights are as they were.
    """
    refuse_weights_with_state(model, policies, "gptq")
    warn_of_overridden(model, *match(model, policies))
    calls = list(map(arguments_of, held(batches)))
    with _calibrating(model):
        weights = find_weights(model, policies, calls, "gptq")
        names = {weight.parameter: printable(weight.name) for weight in weights}
        stacks = {w.parameter: [Matrices(use) for use in rounded_uses(w)[1]] for w in weights}
        for parameter, name in names.items():
            if not parameter.isfinite().all():
                raise ValueError(f"gptq cannot round {name}, which holds NaN or infinity")
        solved = _solve_all(model, policies, calls, stacks, names)
    if idle := [names[p] + note for p in names if (note := solved[p][1]) is not None]:
        warnings.warn(
            f"these got no input but zeros on the batches, so gptq rounded them as round_weights "
            f"would: {', '.join(idle)}. More batches may reach them",
            stacklevel=2,
        )
    packed = {weight.name: solved[weight.parameter][0] for weight in weights}
    _write([(weight.parameter, packed[weight.name]) for weight in weights])
    note_written(weights)
    return packed


@contextmanager
def _calibrating(model: Module) -> Iterator[None]:
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # or nothing is compiled, and importing it is slow
            stack.callback(force_eager()[1])
        stack.enter_context(torch.no_grad())
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        yield


def _solve_all(
    model: Module,
    policies: Policies,
    calls: list[Arguments],
    stacks: dict[Tensor, list[Matrices]],
    names: dict[Tensor, str],
) -> dict[Tensor, tuple[Packed, str | None]]:
    given = {"*": policies} if isinstance(policies, Policy) else policies
    # The products are divided as the policies divide them, and nothing is rounded.
    unrounded = {k: v and Policy(ops=v.ops, skip=v.skip) for k, v in given.items()}
    stages, solved = Stages(model, calls, stacks, names), {}

    def solve_stage(stage: Stage) -> None:
        while stage:  # each weight's statistics are freed once it is solved
            parameter = next(iter(stage))
            try:
                solved[parameter] = _solve(parameter, stacks[parameter], stage.pop(parameter).sums)
            except ValueError as error:
                raise ValueError(f"gptq cannot round {names[parameter]}: {error}") from None

    with start(model, unrounded), ExitStack() as stack:
        stack.callback(listen(model, stages, borrows=True))
        order = stages.probe()
        try:
            for stage in stages.quickly(order):
                solve_stage(stage)
            return solved
        except NoChain:
            pass
        # The stage that failed comes first, so that an error of its own is not long in coming.
        order.sort(key=lambda weights: weights[0] in solved)
        for stage in stages.slowly(order):
            solve_stage(stage)
    return solved


def _solve(
    parameter: Tensor, stacks: list[Matrices], sums: list[Tensor]
) -> tuple[Packed, str | None]:
    """With a note for the warning, if any of its matrices had no input."""
    cast = stacks[0].use.cast
    assert cast is not None
    with torch.autocast(parameter.device.type, enabled=False):
        pieces = (
            Piece(
                m.use,
                solve(columns_for(m.use.cast or cast, m, m.use.part.of(parameter)), h),
                m.restore,
            )
            for m, h in zip(stacks, sums, strict=True)
        )
        packed = join(parameter, cast, pieces)
    reached = torch.cat([h.diagonal(0, 1, 2).any(1) for h in sums])
    if reached.all():
        return packed, None
    return packed, f" ({int((~reached).sum())} of {len(reached)} matrices)" * (len(reached) > 1)


def _write(weights: list[tuple[Tensor, Packed]]) -> None:
    """All or none. The old values wait in a temporary file, so that memory holds one model."""
    with SpooledTemporaryFile(_BACKUP_IN_MEMORY) as backup:
        written: list[tuple[Tensor, int]] = []
        try:
            for parameter, packed in weights:
                place, old = backup.tell(), parameter.detach().cpu().contiguous()
                backup.write(old.view(-1).view(torch.uint8).numpy().data)
                backup.flush()
                written.append((parameter, place))
                _assign(parameter, packed.unpack())
        except BaseException:
            while written:
                try:
                    _restore(backup, *written[-1])
                    written.pop()
                except KeyboardInterrupt:  # a second one must not leave the model half rounded
                    continue
            raise


def _restore(backup: IO[bytes], parameter: Tensor, place: int) -> None:
    backup.seek(place)
    old = torch.frombuffer(bytearray(backup.read(parameter.nbytes)), dtype=parameter.dtype)
    _assign(parameter, old.view(parameter.shape))


def _assign(parameter: Tensor, values: Tensor) -> None:
    with torch.inference_mode(parameter.is_inference()), torch.no_grad():
        parameter.copy_(values)
