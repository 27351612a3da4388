"""The calls that are timed, each with a check of its result."""
