"""Readers, splits, word lists and the starter set."""
