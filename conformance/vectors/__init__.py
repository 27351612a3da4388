"""Test vectors for a device: `qfast vectors` writes them, and `qfast verify` checks answers."""
