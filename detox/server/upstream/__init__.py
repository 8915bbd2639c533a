"""The server that writes the replies: its client, and starting one for a local model."""
