"""Runs a subject, on a thread or in a process, and brings back what it returned."""
