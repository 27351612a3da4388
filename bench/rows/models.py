"""The rows that time a whole model, and their targets."""

from collections.abc import Iterator

from ..work import training
from .row import Row, Versus


def rows(quick: bool) -> Iterator[Row]:
    yield from _training()


def _training() -> Iterator[Row]:
    for name, step, bound in (
        ("FP8, by simulate", training.step(training.simulated_fp8), 1.3),
        ("FP8, by quantizers", training.step(training.hand_placed_fp8), None),
        (
            "MXFP8 operands, by simulate",
            training.step(training.simulated_mxfp8, training.multiplies_in_mxfp8),
            None,
        ),
    ):
        versus = Versus("float32", training.step(training.in_float32), bound)
        section = "A training step, one thread"
        yield Row(section, name, step, training.PIXELS, versus, threads=1, streams=False)
