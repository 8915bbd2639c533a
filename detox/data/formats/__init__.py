"""What a row holds: its columns, its messages and the chat logs of each provider."""
