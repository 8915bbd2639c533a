"""Chat templates, thinking and images."""
