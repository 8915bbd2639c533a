"""The table of results, and the verdict that follows from it. Nothing here measures or loads a model."""
