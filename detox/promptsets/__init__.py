"""Prompt sets of one's own: built, perturbed, mined and reviewed."""
