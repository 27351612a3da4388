"""Matrix units, one model in each file: its parameters, its presets and its arithmetic.

A model is handed the function that rounds, so these files import no rounding.
"""
