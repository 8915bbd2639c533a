"""The Method protocol, the one loop, the anchor, and fitting a judge."""
