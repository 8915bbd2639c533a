"""Writing a model's folder, and uploading it."""
