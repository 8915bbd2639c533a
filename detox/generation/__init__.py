"""The Sampler protocol, its local and served samplers, and the guards."""
