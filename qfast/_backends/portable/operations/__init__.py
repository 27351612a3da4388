"""Arithmetic, in the steps that csrc/core/arithmetic/enclose.h describes."""
