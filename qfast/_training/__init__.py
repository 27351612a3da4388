"""Low precision in models: casts, `simulate`, `observe` and the optimizer."""
