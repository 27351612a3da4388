"""Describes each torch operator that `simulate` knows as products."""
