"""Writing sheets for people to rate, and summing up their ratings."""
