"""The public functions on numbers and arrays: rounding, codes and arithmetic."""
