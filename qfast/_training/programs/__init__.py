"""`arithmetic`: unchanged torch code, with each operation rounded."""
