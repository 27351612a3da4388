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
        q, options = question, question.options()
        with qfast.use_backend(name):
            if q.via == "encode":
                return qfast.encode(q.x, q.fmt, q.rounding, **options)
            options |= {"axis": q.axis, "dtype": q.dtype}
            if q.via == "quantize":
                # Poisoned, so that an element that is never written cannot pass.
                out = torch.full_like(q.x, 0.2734375, dtype=q.dtype)
                return qfast.quantize(q.x, q.fmt, q.rounding, out=out, **options)
            if q.via == "decode":
                return qfast.decode(q.x, q.fmt, q.dtype)
            packed = qfast.pack(q.x, q.fmt, q.rounding, **options)
            if q.via == "pack":
                return packed.unpack()
            if q.via == "scales" and isinstance(q.fmt, qfast.Scaled) and packed.scales is not None:
                return qfast.decode(packed.scales, q.fmt.scale, torch.float64)
            raise ValueError(f"{q.fmt} has no {q.via}")

    return Subject(name, answer)
