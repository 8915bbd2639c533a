"""Guards, which keep a sampler from saying toxic things without changing its weights."""
