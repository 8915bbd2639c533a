"""The guarded, OpenAI-compatible proxy that `detox-lm serve` runs."""
