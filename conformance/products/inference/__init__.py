"""Finds an accumulator's parameters from the results that it gives."""
