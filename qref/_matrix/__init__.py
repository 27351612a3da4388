"""Matrix products, as accumulators and tensor cores sum them."""
