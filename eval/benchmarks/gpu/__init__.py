"""The GPU check. `__main__.py` describes it."""
