"""Going on from a served model's replies, for the commands that have no folder of their own."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from detox.generation.sampler import Sampler
from detox.runtime.cache import cache_folder, check_cache
from detox.runtime.console import note
from detox.runtime.hashing import digest
from detox.runtime.processes import on_main


@contextmanager
def keeping_replies(sampler: Sampler, command: Any, resume: bool) -> Iterator[None]:
    """They stay in the cache until the block ends well. Only `resume` uses those of an earlier try."""
    if not sampler.service:
        yield
        return
    check_cache()
    folder = cache_folder() / "replies" / digest(sampler.identity().exact, command)
    if not resume and on_main(folder.exists):
        note("This command was cut short before, and starts again. With --resume, it would go on.")
        on_main(lambda: shutil.rmtree(folder))
    sampler.service.keep_in(folder)
    yield
    sampler.service.report()
    on_main(lambda: shutil.rmtree(folder, ignore_errors=True))
