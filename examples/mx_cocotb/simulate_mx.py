"""Runs the cocotb testbench on an MXFP4 quantizer in Icarus Verilog.

The exit status is 0 if the design passed, 1 if it failed, and 2 if it could not be simulated.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from cocotb_tools.runner import get_runner

TOP = "mxfp4_quantizer"


def passes(design: Path, seed: int) -> bool:
    runner = get_runner("icarus")
    with tempfile.TemporaryDirectory() as folder:
        runner.build(sources=[design], hdl_toplevel=TOP, build_dir=folder, timescale=("1ns", "1ns"))
        # By default cocotb rewrites the assertions of every module that is imported, which is slow.
        only_ours = {"COCOTB_REWRITE_ASSERTION_FILES": "mx_testbench.py"}
        results = runner.test("mx_testbench", TOP, seed=seed, extra_env=only_ours)
        # The simulator's own exit status is 0 even when a test fails.
        cases = list(ElementTree.parse(results).iter("testcase"))
    if not cases or any(case.find("skipped") is not None for case in cases):
        raise RuntimeError("the test did not run")
    return all(case.find(kind) is None for case in cases for kind in ("failure", "error"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "design", nargs="?", type=Path, default=Path(__file__).with_name(f"{TOP}.v")
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    try:
        passed = passes(arguments.design, arguments.seed)
    except (OSError, RuntimeError, SystemExit) as error:  # cocotb exits if Icarus is missing
        print(f"cannot simulate {arguments.design}: {error}", file=sys.stderr)
        return 2
    print("PASSED" if passed else "FAILED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
