"""`Cast` and `Quantizer`, the rounding of gradients, and the checks for going out of range."""
