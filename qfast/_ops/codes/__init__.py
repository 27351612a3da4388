"""`encode`, `decode` and `pack`: the bits that a device would store."""
