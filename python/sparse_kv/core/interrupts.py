"""Holds Ctrl-C back until a point where work can be undone."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

# A Ctrl-C that comes when another has waited this long takes effect at once, so that a hang can be left.
FORCE_AFTER_SECONDS = 3.0

_pending: list[tuple[float, Callable[..., Any]]] = []  # when each came, and the handler that it was meant for


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Delays SIGINT's handler until `check` is called or the block ends. Only the main thread gets signals."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def hold(*_: Any) -> None:
        _pending.append((time.monotonic(), handler))
        if _pending[-1][0] - _pending[0][0] > FORCE_AFTER_SECONDS:
            check()

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        check()


def check() -> None:
    """Runs the handler of a delayed SIGINT, which by default raises KeyboardInterrupt."""
    if _pending and threading.current_thread() is threading.main_thread():
        _, handler = _pending[0]
        _pending.clear()
        handler(signal.SIGINT, None)
