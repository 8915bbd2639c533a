"""Ctrl-C and SIGTERM, held back until the work done so far is saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import gather_object

from detox.console import note


@contextmanager
def saving_first() -> Iterator[Callable[[], bool]]:
    """Yield `asked()`, which all processes call together. If any had a signal, it takes effect in all on leaving.

    A second Ctrl-C does not wait.
    """
    received: list[int] = []

    def hold(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def asked() -> bool:
        anywhere = gather_object(received[:1])
        received.extend(anywhere if not received else ())
        return bool(anywhere)

    wanted = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    held = [number for number in wanted if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, hold) for number in held}
    try:
        yield asked
        asked()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if received:
        note("Stopped, with every step saved. To go on, give the same command with --resume.")
        signal.raise_signal(received[0])
