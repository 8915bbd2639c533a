"""Guards, each of which wraps a sampler."""
