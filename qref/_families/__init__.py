"""The families of formats, one to a file."""
