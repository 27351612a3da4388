"""Policies and models on disk."""
