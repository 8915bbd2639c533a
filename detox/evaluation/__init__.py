"""Measuring models. Evaluators return rows of the table of results, and print nothing."""
