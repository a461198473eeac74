"""Definitions, errors, input checks and the key hash. NumPy only."""
