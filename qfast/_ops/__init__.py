"""The functions on tensors: they check their arguments and hand them to a backend."""
