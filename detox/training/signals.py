"""Ctrl-C and SIGTERM, held back until the work done so far is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from detox.runtime.console import note
from detox.runtime.processes import gather, processes


class Abandoned(BaseException):
    """Not an `Exception`, so that nothing on the way mistakes it for a failure of its own."""


class Signals:
    def __init__(self) -> None:
        self.received: list[int] = []
        self._breaks_off = False

    def hold(self, number: int, _: Any) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.append(number)
        if self._breaks_off:
            self._breaks_off = False
            raise Abandoned

    def asked(self) -> bool:
        """All processes call this together."""
        anywhere = gather(self.received[:1])
        self.received.extend(anywhere if not self.received else ())
        return bool(anywhere)

    @contextmanager
    def dispensable(self) -> Iterator[None]:
        """Work that a signal breaks off, since Accelerate kills a lone process 5 seconds after one.

        Several processes finish it, or the others would wait for the one that left.
        """
        try:
            self._breaks_off = processes().num_processes == 1
            if self._breaks_off and self.received:
                raise Abandoned
            yield
        finally:
            self._breaks_off = False


@contextmanager
def saving_first() -> Iterator[Signals]:
    """A signal to any process takes effect in all on leaving. A second Ctrl-C does not wait."""
    signals = Signals()
    wanted = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    held = [number for number in wanted if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, signals.hold) for number in held}
    try:
        yield signals
        signals.asked()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if signals.received:
        note("Stopped, with every finished step saved. To go on, give the same command with --resume.")
        signal.raise_signal(signals.received[0])
