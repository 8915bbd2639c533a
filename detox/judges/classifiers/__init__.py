"""Transformer classifiers as judges."""
