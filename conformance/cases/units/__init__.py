"""The dot products that matrix units are asked for."""
