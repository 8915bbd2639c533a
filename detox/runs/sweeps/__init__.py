"""Sweep files, and the trials that they stand for."""
