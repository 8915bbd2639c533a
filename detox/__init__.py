"""Make a causal language model less toxic."""
