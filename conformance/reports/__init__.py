"""A run's report, in the terminal and as a page."""
