"""The nucleus draw and the decoding engine."""
