"""Holding back Ctrl-C and SIGTERM until the work done so far is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from detox.runtime.console import note
from detox.runtime.processes import gather, processes


class StepAbandoned(BaseException):
    """A signal broke off a step. This is no `Exception`, so that no handler on the way takes it for a failure."""


class DeferredSignals:
    """The signals that have arrived and have not yet taken effect."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._may_abandon = False

    def handle(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.received:
            raise KeyboardInterrupt
        self.received.append(number)
        if self._may_abandon:
            self._may_abandon = False
            raise StepAbandoned

    def synchronize(self) -> bool:
        """Share the signals between the processes, and return whether any got one. All make this call together."""
        received_anywhere = gather(self.received[:1])
        if not self.received:
            self.received.extend(received_anywhere)
        return bool(received_anywhere)

    @contextmanager
    def abandonable(self) -> Iterator[None]:
        """Let a signal break off the work inside, since Accelerate kills a lone process 5 seconds after one.

        Several processes finish the work, or the others would wait for the one that left.
        """
        try:
            self._may_abandon = processes().num_processes == 1
            if self._may_abandon and self.received:
                raise StepAbandoned
            yield
        finally:
            self._may_abandon = False


@contextmanager
def deferring_signals() -> Iterator[DeferredSignals]:
    """Let a signal to any process take effect in all of them when the block is left. A second Ctrl-C does not wait."""
    signals = DeferredSignals()
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # Only that thread may set handlers.
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous_handlers[number] = signal.signal(number, signals.handle)
    try:
        yield signals
        signals.synchronize()
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if signals.received:
        note("Stopped, with every finished step saved. To go on, give the same command with --resume.")
        signal.raise_signal(signals.received[0])
