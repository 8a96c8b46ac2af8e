"""Ctrl-C, SIGTERM and a closed terminal, as a request to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def stop_requests(requested: threading.Event) -> Iterator[None]:
    """Signals set the event and interrupt nothing, so that a second Ctrl-C cannot cut the saving short."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                previous = signal.getsignal(number)
                if previous is not None and not (number == signal.SIGHUP and previous == signal.SIG_IGN):  # nohup
                    signal.signal(number, lambda *_: requested.set())
                    stack.callback(signal.signal, number, previous)
        yield
