"""Interrupting a step at the points where its work can be undone. Ctrl-C is held back until one."""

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
_thread = threading.local()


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


@contextlib.contextmanager
def polling(poll: Callable[[], None]) -> Iterator[None]:
    """Has `check` call a function on this thread, which interrupts by raising a BaseException."""
    _thread.poll = poll
    try:
        yield
    finally:
        _thread.poll = None


def check() -> None:
    """Polls, and runs the handler of a delayed SIGINT, which by default raises KeyboardInterrupt."""
    if poll := getattr(_thread, "poll", None):
        poll()
    if _pending and _handlers and _on_main_thread():
        _deliver(_handlers[0])


def _hold(*_: Any) -> None:
    _pending.append(time.monotonic())
    if _pending[-1] - _pending[0] > FORCE_AFTER_SECONDS and _handlers:
        _deliver(_handlers[0])


def _deliver(handler: Callable[..., Any]) -> None:
    if _pending:
        _pending.clear()
        handler(signal.SIGINT, None)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
