"""The state of a module's call and of an operator inside it."""
