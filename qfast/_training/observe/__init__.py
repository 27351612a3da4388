"""`observe`: the range of a model's tensors, and what formats do to them."""
