"""Holds Ctrl-C back until a point where work can be undone."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

# A Ctrl-C that comes when another has waited this long takes effect at once, so that a hang can be left.
FORCE_AFTER_SECONDS = 3.0

_pending: list[float] = []  # when each came
_handlers: list[Callable[..., Any]] = []  # the one that has been replaced, while it is


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Delays SIGINT's handler until `check` is called or the outermost block ends, on the main thread."""
    if _handlers or not _on_main_thread() or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
        return
    try:
        _handlers.append(handler)
        signal.signal(signal.SIGINT, _hold)
        yield
    finally:
        _handlers.clear()
        signal.signal(signal.SIGINT, handler)
        _deliver(handler)


def check() -> None:
    """Runs the handler of a delayed SIGINT, which by default raises KeyboardInterrupt."""
    if _pending and _handlers and _on_main_thread():
        _deliver(_handlers[0])


def _hold(*_: Any) -> None:
    _pending.append(time.monotonic())
    if _pending[-1] - _pending[0] > FORCE_AFTER_SECONDS:
        check()


def _deliver(handler: Callable[..., Any]) -> None:
    if _pending:
        _pending.clear()
        handler(signal.SIGINT, None)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
