"""Generative models as judges."""
