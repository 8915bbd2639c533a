"""Choosing the strength of the trained update."""
