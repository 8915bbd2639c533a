"""Whether the model still predicts real text, and still writes text that makes sense."""
