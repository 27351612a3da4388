"""Runs a script with the drop-ins in place of QPyTorch and QPyTorch+."""

import argparse
import runpy
import sys
from pathlib import Path

from . import install, set_fixed_point_ties


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m qfast.compat", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "--fixed-point-ties", choices=["even", "away"], help="'away' is their GPU rule"
    )
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    given = parser.parse_args()
    if not given.script.exists():
        parser.error(f"there is no script {given.script}")
    if given.fixed_point_ties:
        set_fixed_point_ties(given.fixed_point_ties)
    # As `python script.py` would have them. argparse drops a "--", so the arguments are cut anew.
    sys.argv = sys.argv[sys.argv.index(next(a for a in sys.argv[1:] if Path(a) == given.script)) :]
    if not sys.flags.safe_path:
        sys.path[0] = str(given.script.resolve().parent)
    install()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
