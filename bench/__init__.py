"""Times the kernels beside a copy and beside each peer.

Run it with `qfast bench`. The modules of this package are not a public interface.
"""
