"""The old place of `chat_logs.blocking`, until its callers have moved."""


# MOVED: this forwards names to their new modules, and goes once their callers import them from there.
def __getattr__(name: str):  # type: ignore[no-untyped-def]
    import importlib

    moved = {"detox.data.formats.chat_logs.blocking": ["is_blocked_error", "is_blocked_finish"]}
    for module, names in moved.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(name)
