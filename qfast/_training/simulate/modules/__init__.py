"""Wraps modules, so that their operators are intercepted."""
