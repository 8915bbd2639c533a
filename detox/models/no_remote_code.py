"""Keeping libraries from fetching code from the Hub, as transformers and bitsandbytes do by default.

Each switch holds only inside its block, so that a program which imports detox keeps its own choices.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """A model that is loaded in this block computes with the installed code alone.

    `use_kernels=False` would not reach a model that another library loads, or a kernel that a config names.
    """
    with patch.dict(os.environ, USE_HUB_KERNELS="NO"):
        yield


@contextmanager
def without_bitsandbytes() -> Iterator[None]:
    """PEFT imports bitsandbytes wherever it is installed, to look for layers that no model here has."""
    from peft.import_utils import is_bnb_4bit_available, is_bnb_available

    def forget_answers() -> None:
        is_bnb_available.cache_clear()
        is_bnb_4bit_available.cache_clear()

    forget_answers()
    try:
        with _hidden("bitsandbytes"):
            yield
    finally:
        forget_answers()


@contextmanager
def offline_bitsandbytes() -> Iterator[None]:
    """bitsandbytes asks the Hub for a matrix product that is never used here, and warns if it cannot have it."""
    with _hidden("kernels"), patch.object(logging.getLogger("bitsandbytes.backends.cpu.ops"), "disabled", True):
        yield


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    """In this block, Python takes the package for one that is not installed."""
    module = sys.modules.get(package)
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]
        if module:
            sys.modules[package] = module
