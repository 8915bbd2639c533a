"""The decoders that sample from local weights."""
