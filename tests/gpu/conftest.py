"""The tests of `on_device/` need a GPU. test_simulated.py runs them on a simulated one, in a process of their own.

To run them on a real one: ACCELERATE_USE_CPU=false pytest tests/gpu/on_device
"""

import os

collect_ignore = ["on_device"] if os.environ["ACCELERATE_USE_CPU"] == "true" else []
