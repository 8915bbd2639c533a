"""Resuming from a sampler's stored replies, for the commands that have no folder of their own."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from detox.generation.endings import report_endings
from detox.generation.sampler import Sampler
from detox.runtime.cache import cache_folder, check_cache
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest
from detox.runtime.processes import on_main


@contextmanager
def storing_replies(sampler: Sampler, command: Any, resume: bool) -> Iterator[None]:
    """Store the sampler's replies in the cache until the block ends without an error.

    `command` identifies the work. The replies of an earlier try are used with `resume`, and refused without it.
    """
    if not sampler.stores_replies:
        yield
        return
    check_cache()
    folder = cache_folder() / "replies" / digest(sampler.identity().exact, command)
    seen_by_this_process = sampler.store_replies_in(folder)
    stored_replies = on_main(lambda: seen_by_this_process)  # so that all processes decide alike
    if stored_replies and not resume:
        raise InputError(
            f"This command was cut short after {stored_replies:,} replies. "
            f"Add --resume to go on from them, or remove {folder}."
        )
    with suppress(GeneratorExit):  # the caller wants no more rows
        yield
        report_endings(sampler)
    on_main(lambda: shutil.rmtree(folder, ignore_errors=True))
