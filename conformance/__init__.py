"""Proves that qref agrees with outside oracles, and that every backend agrees with qref.

Run it with `qfast conformance`. The modules of this package are not a public interface.
"""
