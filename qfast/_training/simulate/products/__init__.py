"""Runs the three passes of a product on rounded operands."""
