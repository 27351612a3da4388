"""The parts of `qfast.optim`: gradients, loss scales, master weights and stored state."""
