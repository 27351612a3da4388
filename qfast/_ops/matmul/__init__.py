"""`matmul`: matrix products with low-precision sums."""
