"""Guards around a model that is already trained."""
