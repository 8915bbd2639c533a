"""A reader for each form of chat log. Each gives OpenAI's chat messages, or None for what is not of its form."""
