"""The Method protocol, the one loop and the anchor."""
