"""Sweeps: W&B's files, what makes a run a trial, and running trials without W&B."""
