"""The recipe, and a run's preparation, steps and folder."""
