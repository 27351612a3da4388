"""Judges someone else's quantizer, which the command line calls a subject."""
