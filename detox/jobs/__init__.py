"""The recipe, and the jobs that the commands run."""
