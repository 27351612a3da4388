"""Importing this puts the drop-in in its place."""

from qfast.compat import install

install()
