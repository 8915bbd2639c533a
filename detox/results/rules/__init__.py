"""The rules that a verdict applies to the table of results."""
