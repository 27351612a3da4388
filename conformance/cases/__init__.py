"""The calls that each level makes, with inputs taken from the format's own edges."""
