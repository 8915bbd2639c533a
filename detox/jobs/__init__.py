"""One file for each command's job. `run.py` is the main path, and the best place to start reading."""
