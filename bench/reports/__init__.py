"""The speed report, in the terminal and as a page, and its comparison with a stored one."""
