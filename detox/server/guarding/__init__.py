"""Applying the guards to a completion, whole or streamed."""
