"""Splits a run into tasks, spreads them over processes and adds up the results."""
