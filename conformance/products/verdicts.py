"""Judging a matrix product from Python."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from qref import Scaled
from qref._formats import check_int, display_name

from ..subjects.subject import SubjectError
from ..verdicts import Verdict
from .inference.search import infer, known_units
from .models import Model, checked_inputs, checked_model
from .operands import Pair
from .report import verdict_of
from .subject import asking
from .trial import Trial, checked_kinds


def check_matmul(
    subject: Callable[..., Any] | str,
    accumulator: Any,
    *,
    inputs: Any = None,
    seed: int = 0,
    device: str = "cpu",
    timeout: float = 30.0,
    array: str = "torch",
    ignore: Iterable[str] = (),
) -> Verdict:
    """Compare a matrix product with `qref.matmul`, bit for bit.

    Args:
        subject: takes float32 matrices a, b and c, which it may overwrite, and returns a @ b + c.
            For a block-scaled unit, its operands are what `pack` makes of a and b, with the blocks
            along the sum. A function runs in this process, and "module:function" or
            "library.so:symbol" in another.
        accumulator: what `matmul` takes, or its text. It cannot round stochastically.
        inputs: the format of a's and b's values, or a pair, if the accumulator names none. For an
            `Accumulator` the default is float32.
        seed: chooses the operands.
        device, timeout, array: as in `check`.
        ignore: kinds of mismatch that count as not checked: "NaN", "sign of zero", "overflow" or
            "subnormals".

    Raises:
        ValueError, TypeError: for a bad argument, or a subject that cannot be imported.
    """
    model, pair = checked_model(accumulator, inputs)
    random, kinds = generator(seed), checked_kinds(ignore)
    with asking(subject, array, str(device), timeout) as ask:
        return verdict_of(Trial(ask, model, pair, random, kinds).run())


def identify(
    subject: Callable[..., Any] | str,
    inputs: Any,
    *,
    seed: int = 0,
    device: str = "cpu",
    timeout: float = 30.0,
    array: str = "torch",
) -> Model | None:
    """The accumulator that a matrix product sums as, or None if none was found.

    It is returned only after it has passed `check_matmul` on operands that took no part in finding
    it, and holds for operands in `inputs`, which is a format or a pair. The other arguments are
    those of `check_matmul`.

    Raises:
        ValueError, TypeError: for a bad argument, or a subject that gives no usable answer.
    """
    pair, random = checked_unknown_inputs(inputs), generator(seed)
    with asking(subject, array, str(device), timeout) as ask:
        try:
            return infer(ask, pair, random).model
        except SubjectError as error:
            raise ValueError(f"the subject {error}") from None


def generator(seed: int) -> np.random.Generator:
    return np.random.default_rng(check_int("seed", seed, 0, 2**64 - 1))


def checked_unknown_inputs(inputs: Any) -> Pair:
    pair = checked_inputs(inputs)
    if any(isinstance(fmt, Scaled) for fmt in pair) and not known_units(pair):
        names = " by ".join(dict.fromkeys(map(display_name, pair)))
        raise ValueError(
            f"no matrix unit multiplies {names}. Give formats that hold the scaled values"
        )
    return pair
