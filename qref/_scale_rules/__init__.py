"""The rules that choose a block's scale, one to a file."""
