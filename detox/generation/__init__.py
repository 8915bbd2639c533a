"""The Sampler protocol, the local engines and the guards."""
