"""Correctly rounded arithmetic: `add`, `sqrt`, `exp` and the rest."""
