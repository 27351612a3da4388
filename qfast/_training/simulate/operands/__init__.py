"""The shapes of a product, and how its operands are laid out for rounding."""
