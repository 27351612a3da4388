"""The rows of the report, and their targets."""
