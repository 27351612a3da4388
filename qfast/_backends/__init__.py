"""Chooses a backend and runs a plan on it: the CPU's kernels, CUDA's or plain torch."""
