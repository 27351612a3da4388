"""What a kernel is told about one arithmetic operation."""
