"""The parts of `qfast.optim`."""
