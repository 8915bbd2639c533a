"""Processes, the device, job folders, the cache, files, settings, the console and errors."""
