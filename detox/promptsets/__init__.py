"""Prompt sets of one's own: built, perturbed and mined."""
