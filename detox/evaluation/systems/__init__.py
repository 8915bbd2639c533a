"""What an evaluator measures: a model that can be sampled, or outputs that were made elsewhere."""
