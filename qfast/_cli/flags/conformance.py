"""The flags of `qfast conformance`."""

import argparse

from .common import FORMAT_HELP, report_files


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    levels = (
        "1: each format's edges. 2: a sweep of parameters too. 3: every input, or for MX every pair"
    )
    add("--level", type=int, choices=[1, 2, 3], default=1, help=levels)
    for flag, summary in (
        ("--format", FORMAT_HELP),
        ("--rounding", "a rounding mode"),
        ("--backend", "a backend. If any backend or oracle is named, no other runs"),
        ("--oracle", "an outside library, such as softfloat, gfloat, torchao or mmasim"),
    ):
        add(flag, action="append", default=[], help=f"{summary} (repeatable)")
    add("--device", help="where a subject, or the portable and CUDA backends, run, as 'mps'")
    add("--overflow", help="one overflow rule")
    add("--seed", type=int, default=0, help="chooses the sampled cases")
    add("--shard", default="1/1", metavar="I/N", help="run part I of N, counting from 1")
    add("--restart", action="store_true", help="discard the work of an interrupted run")
    subject = "judge this quantizer, for one format and mode. Also FILE.py:FUNCTION, LIB.so:SYMBOL"
    add("--subject", metavar="MODULE:FUNCTION", help=subject)
    add("--input", metavar="DTYPE", help="a subject's input: float32 (default), bfloat16, float16")
    add("--returns", metavar="WHAT", help="its result: values (default), codes or codes,scales")
    add("--array", metavar="LIBRARY", help="what it takes: torch (default) or numpy")
    ignore = "a kind of mismatch, as 'NaN', that counts as not checked (repeatable)"
    add("--ignore", action="append", metavar="KIND", help=ignore)
    add("--ulp", type=int, metavar="N", help="how many steps of the format it may be off by (0)")
    add("--random-bits", type=int, metavar="N", help="the width of a subject's noise (32)")
    add("--timeout", type=float, metavar="SECONDS", help="the limit on a call of a subject (30)")
    report_files(parser)
