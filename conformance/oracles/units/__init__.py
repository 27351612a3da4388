"""Oracles for matrix units."""
