"""Each block's scale: by its rule, and by a search."""
