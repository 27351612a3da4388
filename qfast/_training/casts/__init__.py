"""A rounding that is made on every step, with its gradient and its overflow check."""
