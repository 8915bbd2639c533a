"""The loss terms that keep the tuned model close to its base."""
