"""Load a model, attach an update, scale it and export it."""
