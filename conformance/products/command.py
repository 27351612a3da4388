"""`qfast check-matmul` and `qfast identify`."""

from argparse import Namespace
from contextlib import ExitStack
from typing import Any

from qfast._cli.terminal import checking_usage, results_console
from qref._formats import split_pair

from ..subjects.subject import SubjectError
from .inference.search import infer
from .models import checked_model
from .report import findings_text, verdict_of
from .subject import asking
from .trial import Trial, checked_kinds
from .verdicts import checked_unknown_inputs, generator


def main(arguments: Namespace) -> int:
    with ExitStack() as stack:
        with checking_usage():
            given: Any = None if arguments.input is None else split_pair(arguments.input)
            given = given[0] if given is not None and len(given) == 1 else given
            if arguments.command == "identify":
                inputs = checked_unknown_inputs(given)
            else:
                model, inputs = checked_model(arguments.accumulator, given)
                words = (kind.strip() for text in arguments.ignore for kind in text.split(","))
                ignore = checked_kinds(words)
            random = generator(arguments.seed)
            options = arguments.array, arguments.device, arguments.timeout
            ask = stack.enter_context(asking(arguments.subject, *options))
        if arguments.command == "identify":
            try:
                found = infer(ask, inputs, random)
                passed, text = found.model is not None, findings_text(found)
            except SubjectError as error:
                passed, text = False, f"FAILED: the subject {error}"
        else:
            verdict = verdict_of(Trial(ask, model, inputs, random, ignore).run())
            passed, text = verdict.passed, verdict.report
    results_console().print(text)
    return int(not passed)
