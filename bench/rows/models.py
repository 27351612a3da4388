"""The rows that time a whole model, and their targets."""

from collections.abc import Iterator

from qfast import Cast, Policy

from ..work import layers, training
from . import rotation
from .row import Row, Versus


def rows(quick: bool) -> Iterator[Row]:
    yield from _training()
    yield from _layers(quick)
    yield from rotation.rows(quick)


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


def _layers(quick: bool) -> Iterator[Row]:
    mxfp8 = Policy("mxfp8", "mxfp8", grad_output="mxfp8")
    versus = Versus("plain", layers.small_linear(None), 5)
    section, name = "A 32 x 32 Linear, one thread", "MXFP8, forward and backward"
    work = layers.small_linear(mxfp8)
    yield Row(section, name, work, layers.SIDE**2, versus, threads=1, streams=False)
    if quick:
        return

    nvfp4 = Policy("nvfp4", "nvfp4", grad_output=Cast("nvfp4", "stochastic"), hadamard=16)
    for name, policy, bound in (
        ("MXFP8", mxfp8, 1.25),
        ("NVFP4, stochastic gradients, hadamard=16", nvfp4, 1.8),
    ):
        versus, work = Versus("float32", layers.llama_step(None), bound), layers.llama_step(policy)
        section, tokens = "A Llama's training step, one thread", layers.BATCH * layers.TOKENS
        yield Row(
            section, name, work, tokens, versus, needs="transformers", threads=1, streams=False
        )

    versus, work = (
        Versus("plain", layers.generate(None), 1.3),
        layers.generate(Policy("nvfp4", "nvfp4")),
    )
    section, name = "generate, SmolLM2-135M's layers", "NVFP4 weights and inputs, cache_weights"
    yield Row(section, name, work, layers.NEW_TOKENS, versus, needs="transformers", streams=False)
