"""One rounding, in four steps: neighbours, the mode, the overflow rule and storage."""
