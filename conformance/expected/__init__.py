"""qref's answers for many inputs at once, and their comparison with other answers."""
