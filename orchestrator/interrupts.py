"""Ctrl-C, SIGTERM, a closed terminal and a deadline, as a request to save and stop."""

import contextlib
import signal
import threading
import time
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


@contextlib.contextmanager
def stop_at(deadline: float | None, requested: threading.Event) -> Iterator[threading.Event]:
    """Sets the event at `deadline`, by `time.monotonic`. Gives another, which says that the deadline was the cause."""
    out_of_time = threading.Event()

    def expire() -> None:
        if not requested.is_set():
            out_of_time.set()
            requested.set()

    timer = threading.Timer((deadline or 0) - time.monotonic(), expire)
    if deadline:
        timer.start()
    try:
        yield out_of_time
    finally:
        timer.cancel()
