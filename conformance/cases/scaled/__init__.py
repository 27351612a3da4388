"""The cases of scaled formats."""
