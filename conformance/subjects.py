"""What is judged against qref."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import qfast

from .suite import Question


class Subject(NamedTuple):
    name: str
    answer: Callable[[Question], torch.Tensor]


def backend_subject(name: str) -> Subject:
    def answer(question: Question) -> torch.Tensor:
        # Poisoned, so that an element that is never written cannot pass.
        out = torch.full_like(question.x, 0.2734375, dtype=question.dtype)
        with qfast.use_backend(name):
            return qfast.quantize(
                question.x,
                question.fmt,
                question.rounding,
                overflow=question.overflow,
                random_bits=question.random_bits,
                seed=question.seed,
                offset=question.offset,
                noise=None if question.noise is None else torch.from_numpy(question.noise),
                dtype=question.dtype,
                out=out,
            )

    return Subject(name, answer)
