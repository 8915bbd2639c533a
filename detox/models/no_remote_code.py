"""Keeping libraries from fetching code from the Hub, as transformers and bitsandbytes do by default.

Each switch holds only inside its block, so that a program which imports detox keeps its own choices.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from peft.import_utils import is_bnb_4bit_available, is_bnb_available


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """A model that is loaded in this block computes with the installed code alone.

    `use_kernels=False` would not reach a model that another library loads, or a kernel that a config names.
    """
    with patch.dict(os.environ, USE_HUB_KERNELS="NO"):
        yield


@contextmanager
def without_bitsandbytes() -> Iterator[None]:
    """Hide bitsandbytes from PEFT, which would import it only to look for layers that no model here has."""

    def clear_peft_caches() -> None:
        is_bnb_available.cache_clear()
        is_bnb_4bit_available.cache_clear()

    clear_peft_caches()
    try:
        with _hiding_package("bitsandbytes"):
            yield
    finally:
        clear_peft_caches()


@contextmanager
def offline_bitsandbytes() -> Iterator[None]:
    """Keep bitsandbytes from asking the Hub for a kernel that is never used here, and from warning that it lacks it."""
    with _hiding_package("kernels"), patch.object(logging.getLogger("bitsandbytes.backends.cpu.ops"), "disabled", True):
        yield


@contextmanager
def _hiding_package(package: str) -> Iterator[None]:
    """In this block, Python takes the package for one that is not installed."""
    module = sys.modules.get(package)
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]
        if module:
            sys.modules[package] = module
