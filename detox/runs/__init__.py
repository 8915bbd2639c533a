"""The recipe, a run's preparation, steps and folder, and all migrations of stored data."""
