"""Tasks of lm-evaluation-harness, an optional library. Only its public API is used."""
