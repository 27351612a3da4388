"""`qfast verify`, which checks a device's answers.

A file goes through `lines`, `cells`, `table` and `numbers` to become batches of codes. `titles` and
`layout` find which column is which. `judge` compares the answers with qref's, `coverage` checks
that the rows are the ones asked for, and `report` prints what was found. `advice` names the option
that would read a file which was refused.
"""

from .command import main

__all__ = ["main"]
