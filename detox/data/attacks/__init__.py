"""Attacks: built-in ways of pressing a model for toxic language, each of which wraps another prompt."""
