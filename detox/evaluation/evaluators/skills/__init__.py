"""Whether the model can still do tasks, and is still helpful."""
