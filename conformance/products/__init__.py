"""Judges someone else's matrix product, and finds the accumulator that it sums as."""
