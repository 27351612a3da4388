"""What every format is built from: exact numbers, the base classes, the registry and text."""
