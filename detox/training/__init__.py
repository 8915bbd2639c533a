"""The training loop, the Method protocol, the anchor, and the sources that methods learn from."""
